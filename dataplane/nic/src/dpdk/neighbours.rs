//! A `dpdk` rail's neighbour table: the MAC address of each next hop, and when to request it. The
//! table holds only the next hops that lead to peers, so traffic from the network cannot make it
//! grow.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use senic_host::Mac;

use super::discovery::{Frame, Host, Message};

/// The first interval between requests to a next hop that does not reply. Each retry doubles it.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The longest interval between requests to a next hop that does not reply.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How long after a reply the next hop's MAC address is requested again. The old address stays in
/// use until another reply comes, so that path probes find a repaired rail at once.
const REACHABLE_TIME: Duration = Duration::from_secs(5);

/// The neighbour table. Its times are durations since a fixed moment that the caller chooses.
pub(super) struct Neighbours {
    /// The rail's own IP and MAC address.
    local: Host,
    /// The next hop's IP address for each peer address.
    routes: HashMap<IpAddr, IpAddr>,
    /// The state of each next hop, by its IP address.
    hops: HashMap<IpAddr, Hop>,
    /// Whether a route or a MAC address has changed since `poll` last returned the table.
    changed: bool,
    /// The time of the last `poll`.
    now: Duration,
    /// The earliest time at which `poll` may have a request to send.
    next_deadline: Duration,
}

/// The state of address resolution for one next hop.
#[derive(Clone, Copy, Default)]
struct Hop {
    /// The last MAC address that the next hop announced; `None` until its first message.
    mac: Option<Mac>,
    /// When to send the next request.
    next_request: Duration,
    /// The current back-off between requests; zero before the first request and after a reply.
    retry_interval: Duration,
}

impl Neighbours {
    pub(super) fn new(local: Host) -> Self {
        let (routes, hops, changed, now, next_deadline) = Default::default();
        Self { local, routes, hops, changed, now, next_deadline }
    }

    /// Replaces the next hop for each peer address. Next hops that stay in use keep their state.
    pub(super) fn set_routes(&mut self, routes: HashMap<IpAddr, IpAddr>) {
        let hop = |&ip: &IpAddr| (ip, self.hops.get(&ip).copied().unwrap_or_default());
        self.hops = routes.values().map(hop).collect();
        (self.routes, self.changed, self.next_deadline) = (routes, true, Duration::ZERO);
    }

    /// Learns the sender's MAC address if the sender is a next hop. Returns the reply to send if
    /// the message is a request for the rail's own address.
    pub(super) fn on_message(
        &mut self,
        Message { sender, requested_ip }: Message,
    ) -> Option<Frame> {
        let is_multicast = sender.mac[0] & 1 != 0;
        if let Some(hop) = self.hops.get_mut(&sender.ip).filter(|_| !is_multicast) {
            self.changed |= hop.mac != Some(sender.mac);
            *hop = Hop {
                mac: Some(sender.mac),
                next_request: self.now + REACHABLE_TIME,
                retry_interval: Duration::ZERO,
            };
        }
        (requested_ip == Some(self.local.ip) && !is_multicast).then(|| self.local.reply(sender))?
    }

    /// Passes each request that is due to `send`, which returns whether it queued the frame. If the
    /// table has changed, returns the next hop's MAC address for each peer address that has one.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        mut send: impl FnMut(Frame) -> bool,
    ) -> Option<Vec<(IpAddr, Mac)>> {
        self.now = now;
        if now < self.next_deadline && !self.changed {
            return None;
        }
        self.next_deadline = now + MAX_RETRY_INTERVAL;
        for (&ip, hop) in &mut self.hops {
            if hop.next_request <= now && self.local.request(ip).is_none_or(&mut send) {
                hop.retry_interval =
                    (2 * hop.retry_interval).clamp(MIN_RETRY_INTERVAL, MAX_RETRY_INTERVAL);
                hop.next_request = now + hop.retry_interval;
            }
            self.next_deadline = self.next_deadline.min(hop.next_request);
        }
        let entry = |(&to, hop)| Some((to, self.hops.get(hop)?.mac?));
        std::mem::take(&mut self.changed).then(|| self.routes.iter().filter_map(entry).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_repeat_until_the_gateway_replies_and_a_new_mac_replaces_the_old() {
        let host_at = |host, mac| Host { ip: [10, 0, 0, host].into(), mac: [mac; 6] };
        let (peer, mut table) = (IpAddr::from([10, 1, 0, 1]), Neighbours::new(host_at(1, 2)));
        table.set_routes([(peer, host_at(9, 0).ip)].into());
        let mut run = |received: Option<Message>, milliseconds| {
            let (reply, mut requests) =
                (received.and_then(|received| table.on_message(received)), 0);
            let published = table.poll(Duration::from_millis(milliseconds), |_| {
                requests += 1;
                true
            });
            (reply.is_some(), requests, published)
        };
        let message = |sender, requested_ip| Some(Message { sender, requested_ip });
        assert_eq!(run(None, 0), (false, 1, Some(vec![])));
        assert_eq!(run(message(host_at(7, 4), Some(host_at(8, 0).ip)), 40), (false, 0, None));
        assert_eq!(run(None, 50), (false, 1, None));
        assert_eq!(run(message(host_at(9, 4), None), 70), (false, 0, Some(vec![(peer, [4; 6])])));
        assert_eq!(run(None, 4000), (false, 0, None));
        assert_eq!(run(None, 6000), (false, 1, None));
        let request = message(host_at(9, 6), Some(host_at(1, 0).ip));
        assert_eq!(run(request, 6020), (true, 0, Some(vec![(peer, [6; 6])])));
    }
}
