//! What the control thread holds: the transport's control side, the rails and the peers' names.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use rustix::event::epoll::{self, EventData, EventFlags};
use senic_config::{Config, quote};
use senic_ipc::control::{Choices, Failure, FailureKind};
use senic_keymgr::Credentials;
use senic_transport::{Control, Incoming, Instant, PeerId, Worker};
use senic_wire::{ChannelId, Name, Refusal, Style, Window};

use super::budget::{Budget, Charge};
use super::configure::settings;
use super::watch::Watch;
use crate::caller::Caller;
use crate::cosched::{Coscheduler, Mailbox};
use crate::crew::Crew;
use crate::keys;
use crate::network::Network;
use crate::rings::{ClientFiles, SharedRings};
use crate::tunnel::Interface;

pub(super) struct Node {
    pub(super) config: Config,
    pub(super) credentials: Credentials,
    pub(super) control: Control<SharedRings>,
    pub(super) network: Network,
    pub(super) tunnel: Option<Interface>,
    /// An embedded engine has none.
    pub(super) coscheduler: Option<Coscheduler>,
    pub(super) crew: Arc<Crew>,
    pub(super) budget: Budget,
    pub(super) watch: Watch,
    pub(super) by_name: HashMap<Name, PeerId>,
    /// A removed peer's stays until its id is used again.
    pub(super) names: HashMap<PeerId, Name>,
    /// Set by a change that clients have not been held against, with the peers that it removed.
    pub(super) unreviewed: Option<Vec<PeerId>>,
    /// The rails or the peers have changed.
    pub(super) needs_routes: bool,
}

impl Node {
    pub(super) fn new(
        config: &Config,
        network: Network,
        coscheduler: Option<Coscheduler>,
        crew: Arc<Crew>,
    ) -> io::Result<(Self, Vec<Worker<SharedRings>>)> {
        let (credentials, settings) =
            (keys::load(config, None)?, settings(config, &network, crew.workers.len()));
        let (control, workers) =
            Control::new(settings, credentials.identity.clone(), Box::new(UnwrapErr(SysRng)));
        let (budget, watch, by_name, names, unreviewed, needs_routes) = Default::default();
        let mut node = Self {
            config: config.clone(),
            credentials,
            control,
            network,
            tunnel: None,
            coscheduler,
            crew,
            budget,
            watch,
            by_name,
            names,
            unreviewed,
            needs_routes,
        };
        let setups = node.new_setups(config, &node.credentials)?;
        node.network.excuse_missing(config);
        node.network.configure(config)?;
        node.tunnel = config
            .tunnel
            .as_ref()
            .map(|tunnel| Interface::open(tunnel, config, &node.crew))
            .transpose()?;
        node.commit(node.crew.now(), setups)?;
        Ok((node, workers))
    }

    pub(super) fn find(&self, name: &str) -> Result<PeerId, Failure> {
        name.parse().ok().and_then(|name| self.by_name.get(&name).copied()).ok_or_else(|| {
            let own = if name == self.config.name.as_str() { ", which is this node" } else { "" };
            let name = quote(name);
            FailureKind::UnknownPeer
                .because(format!("no peer is named {name}{own}; `senicctl status` lists them"))
        })
    }

    /// The window and style that a client has chosen.
    pub(super) fn resolve(&self, choices: Choices) -> Result<(Window, Style), Failure> {
        let Choices { window, latency, redundant, unreliable, protection, group, .. } = choices;
        let window = window.map_or(Ok(self.config.window), Window::new);
        let find = |name: String| {
            let found = self.config.groups.iter().find(|group| group.name.as_str() == name);
            found
                .map(|group| group.name)
                .ok_or_else(|| format!("no [[group]] is named {}", quote(&name)))
        };
        let group =
            group.map(find).transpose().map_err(|cause| FailureKind::Invalid.because(cause))?;
        Ok((
            window.map_err(|error| FailureKind::Invalid.because(error))?,
            Style { latency, redundant, unreliable, protection, tunnel: false, group },
        ))
    }

    pub(super) fn name(&self, peer: PeerId) -> &str {
        self.names.get(&peer).map_or("?", Name::as_str)
    }

    pub(super) fn check_rails(&mut self, now: Instant) {
        if self.network.check_rails(now, &self.config, &self.watch) {
            self.apply_settings(now);
        }
    }

    pub(super) fn refresh_routes(&mut self, now: Instant) {
        // In two steps, so that paths end even if their rail comes back with the same settings.
        if self.network.close_changed(&self.config) {
            self.apply_settings(now);
        }
        if self.network.open_absent(now, &self.config) {
            self.apply_settings(now);
        }
        if let (Some(interface), Some(tunnel)) = (&mut self.tunnel, &self.config.tunnel) {
            interface.repair(tunnel);
        }
        let addresses = self.config.peers.iter().flat_map(|peer| &peer.addresses);
        self.network.refresh_routes(addresses.map(|address| address.ip()));
        for peer in &self.config.peers {
            self.control.set_routes(
                now,
                self.by_name[&peer.name],
                self.network.routes(&peer.addresses),
            );
        }
    }

    /// Makes a channel's memory if the budget allows. The caller books the charge once the
    /// channel has an id.
    pub(super) fn new_rings(
        &self,
        user: u32,
        peer: PeerId,
        window: Window,
        style: Style,
    ) -> Result<(SharedRings, ClientFiles, Charge), Failure> {
        let charge = self.budget.quote(&self.config, Some(user), peer, window, style)?;
        let (rings, files) = SharedRings::new(window, style).map_err(|error| {
            FailureKind::Exhausted.because(format!("senicd cannot make another channel: {error}"))
        })?;
        self.coscheduler
            .iter()
            .for_each(|one| one.instruct(&files.mailbox, round_trip(&self.control, peer)));
        Ok((rings, files, charge))
    }

    pub(super) fn register(
        &mut self,
        now: Instant,
        caller: &Caller,
        channel: ChannelId,
        entry: (PeerId, Arc<Mailbox>),
    ) {
        if let Some(coscheduler) = &mut self.coscheduler {
            coscheduler.register(now, caller, channel, entry);
        }
    }

    /// Returns when that is next due.
    pub(super) fn retune(&mut self, now: Instant) -> Instant {
        let rtt = |peer| round_trip(&self.control, peer);
        self.coscheduler.as_mut().map_or(Instant::NEVER, |coscheduler| coscheduler.retune(now, rtt))
    }

    /// Refuses a call, or accepts it and books its charge.
    pub(super) fn answer(
        &mut self,
        now: Instant,
        incoming: Incoming,
        made: Result<(SharedRings, Charge), Refusal>,
    ) -> Option<ChannelId> {
        match made {
            Ok((rings, charge)) => {
                let channel = self.control.answer(now, incoming, Ok(rings))?;
                self.budget.book(channel, charge);
                Some(channel)
            }
            Err(refusal) => self.control.answer(now, incoming, Err(refusal)),
        }
    }

    pub(super) fn watch_bell(&self, channel: ChannelId) {
        let Some(bell) = self.control.rings(channel).and_then(SharedRings::bell) else { return };
        let bells = &self.crew.workers[channel.home().0].bells;
        // By edge, as a closed bell stays readable until its channel has drained.
        let flags = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        if let Err(error) = epoll::add(bells, bell, EventData::new_u64(channel.0), flags) {
            tracing::error!("a channel may stall, as its bell cannot be watched: {error}");
        }
    }

    /// Whether an application has closed a channel that still owes the peer something.
    pub(super) fn has_draining_channels(&self) -> bool {
        self.budget
            .channels()
            .filter_map(|id| self.control.rings(id)?.bell())
            .any(|bell| bell.is_abandoned())
    }
}

/// The median of the peer's fastest path.
fn round_trip(control: &Control<SharedRings>, peer: PeerId) -> Duration {
    let paths = control.peer(peer).into_iter().flat_map(|view| view.paths);
    paths.map(|path| path.stats.median_rtt()).filter(|rtt| !rtt.is_zero()).min().unwrap_or_default()
}
