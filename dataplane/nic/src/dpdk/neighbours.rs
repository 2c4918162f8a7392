//! A rail's table of next hops, and when to ask for them. It holds only those that lead to peers,
//! so the network cannot make it grow.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use senic_host::Mac;

use super::discovery::{Frame, Message, Station};

/// The pause between questions to a hop that has not answered: at first, and at the longest.
const ASK: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

/// How long an answer is believed. The address is used after that too, until another comes, so
/// that probes find a repaired rail at once.
const FRESH: Duration = Duration::from_secs(5);

/// Times count from any fixed moment.
pub(super) struct Neighbours {
    own: Station,
    /// By peer address.
    routes: HashMap<IpAddr, IpAddr>,
    hops: HashMap<IpAddr, Hop>,
    changed: bool,
    now: Duration,

    due: Duration,
}

#[derive(Clone, Copy, Default)]
struct Hop {
    mac: Option<Mac>,
    ask_at: Duration,
    pause: Duration,
}

impl Neighbours {
    pub(super) fn new(own: Station) -> Self {
        let (routes, hops, changed, now, due) = Default::default();
        Self { own, routes, hops, changed, now, due }
    }

    pub(super) fn reach(&mut self, routes: HashMap<IpAddr, IpAddr>) {
        let hop = |&ip: &IpAddr| (ip, self.hops.get(&ip).copied().unwrap_or_default());
        self.hops = routes.values().map(hop).collect();
        (self.routes, self.changed, self.due) = (routes, true, Duration::ZERO);
    }

    /// Returns the answer, if one is owed.
    pub(super) fn hear(&mut self, Message { sender, wanted }: Message) -> Option<Frame> {
        let is_group = sender.mac[0] & 1 != 0;
        if let Some(hop) = self.hops.get_mut(&sender.ip).filter(|_| !is_group) {
            self.changed |= hop.mac != Some(sender.mac);
            *hop = Hop { mac: Some(sender.mac), ask_at: self.now + FRESH, pause: Duration::ZERO };
        }
        (wanted == Some(self.own.ip) && !is_group).then(|| self.own.answer(sender))?
    }

    /// Asks what is due, if `send` takes it. After a change, returns the Ethernet address for each
    /// peer address.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        mut send: impl FnMut(Frame) -> bool,
    ) -> Option<Vec<(IpAddr, Mac)>> {
        self.now = now;
        if now < self.due && !self.changed {
            return None;
        }
        self.due = now + ASK.1;
        for (&ip, hop) in &mut self.hops {
            if hop.ask_at <= now && self.own.ask(ip).is_none_or(&mut send) {
                hop.pause = (2 * hop.pause).clamp(ASK.0, ASK.1);
                hop.ask_at = now + hop.pause;
            }
            self.due = self.due.min(hop.ask_at);
        }
        let entry = |(&to, hop)| Some((to, self.hops.get(hop)?.mac?));
        std::mem::take(&mut self.changed).then(|| self.routes.iter().filter_map(entry).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_is_asked_until_it_answers_and_a_new_address_replaces_the_old() {
        let station = |host, mac| Station { ip: [10, 0, 0, host].into(), mac: [mac; 6] };
        let (far, mut table) = (IpAddr::from([10, 1, 0, 1]), Neighbours::new(station(1, 2)));
        table.reach([(far, station(9, 0).ip)].into());
        let mut run = |heard: Option<Message>, milliseconds| {
            let (answer, mut questions) = (heard.and_then(|heard| table.hear(heard)), 0);
            let published = table.poll(Duration::from_millis(milliseconds), |_| {
                questions += 1;
                true
            });
            (answer.is_some(), questions, published)
        };
        let says = |sender, wanted| Some(Message { sender, wanted });
        assert_eq!(run(None, 0), (false, 1, Some(vec![])));
        assert_eq!(run(says(station(7, 4), Some(station(8, 0).ip)), 40), (false, 0, None));
        assert_eq!(run(None, 50), (false, 1, None));
        assert_eq!(run(says(station(9, 4), None), 70), (false, 0, Some(vec![(far, [4; 6])])));
        assert_eq!(run(None, 4000), (false, 0, None));
        assert_eq!(run(None, 6000), (false, 1, None));
        let asks = says(station(9, 6), Some(station(1, 0).ip));
        assert_eq!(run(asks, 6020), (true, 0, Some(vec![(far, [6; 6])])));
    }
}
