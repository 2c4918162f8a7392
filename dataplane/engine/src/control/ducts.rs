//! Opens and accepts the tunnel's channels.

use std::sync::Arc;

use senic_transport::{Incoming, Instant};
use senic_wire::tunnel::LEAST_WINDOW;
use senic_wire::{Call, Protection, Refusal, Style, User, WorkerId};

use super::node::Node;
use crate::rings::SharedRings;
use crate::tunnel::Duct;

impl Node {
    /// If it fails, the worker finds that nobody else holds the duct.
    pub(super) fn open_duct(&mut self, now: Instant, home: WorkerId, duct: Arc<Duct>) {
        let style = Style { tunnel: true, ..Style::default() };
        let call = Call { port: 0, window: duct.region.window(), style, user: User::default() };
        if let Some(&peer) = self.by_name.get(&duct.peer)
            && let Ok(charge) = self.budget.quote(&self.config, None, peer, call.window, style)
            && let Ok(id) =
                self.control.connect(now, peer, call, Some(home), SharedRings::Tunnel(duct.clone()))
        {
            duct.id.get_or_init(|| id);
            self.budget.book(id, charge);
        }
    }

    pub(super) fn accept_duct(&mut self, now: Instant, incoming: Incoming) {
        let Incoming { peer, call: Call { window, style, .. }, .. } = incoming;
        let made = match (&self.tunnel, self.names.get(&peer)) {
            (None, _) | (_, None) => Err(Refusal::NoListener),
            _ if style.protection != Protection::Encrypt => Err(Refusal::Unprotected),
            _ if style.unreliable || window.bytes() < LEAST_WINDOW => Err(Refusal::Other),
            (_, Some(&name)) => {
                let charge = self.budget.quote(&self.config, None, peer, window, style).ok();
                Duct::new(name, window).ok().zip(charge).ok_or(Refusal::Exhausted)
            }
        };
        let duct = made.as_ref().ok().map(|(duct, _)| duct.clone());
        let made = made.map(|(duct, charge)| (SharedRings::Tunnel(duct), charge));
        if let Some((id, duct)) = self.answer(now, incoming, made).zip(duct) {
            duct.id.get_or_init(|| id);
        }
    }
}
