//! Pings a rail's neighbours, through the kernel and through AF_XDP, for its [`Proof`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use senic_config::Config;
use senic_host::{Mac, Netlink};
use senic_nic::{Echo, Probe, RailInterface};
use senic_transport::Instant;

use super::proof::Proof;

/// How long to wait for the baseline's answer. Only a rail with no neighbour that answers waits so long.
const BASELINE_WAIT: Duration = Duration::from_millis(200);

/// How long the baseline says something about the network.
const BASELINE_LIFE: Duration = Duration::from_secs(120);

/// Peer addresses whose next hops are looked up for the baseline, and next hops that are pinged.
const MOST_LOOKUPS: usize = 256;
const MOST_NEIGHBOURS: usize = 8;

/// A neighbour that answered a full-size ping before the XDP program was attached.
#[derive(Clone, Copy)]
pub(super) struct Baseline {
    neighbour: IpAddr,
    expires: Instant,
}

impl Baseline {
    pub(super) fn take(
        now: Instant,
        netlink: &Netlink,
        site: &RailInterface,
        config: &Config,
    ) -> Option<Self> {
        let addresses = config.peers.iter().flat_map(|peer| &peer.addresses).take(MOST_LOOKUPS);
        let mut neighbours = Vec::new();
        for &to in addresses.filter(|_| site.link.running) {
            let hop =
                site.facing(to).and_then(|from| netlink.next_hop(site.link.index, from, to.ip()));
            neighbours.extend(hop.filter(|hop| !neighbours.contains(hop)));
            if neighbours.len() == MOST_NEIGHBOURS {
                break;
            }
        }
        let mut echo = Echo::open(site, *neighbours.first()?, rand::random()).ok()?;
        let neighbour = echo.first_to_answer(&neighbours, BASELINE_WAIT)?;
        Some(Self { neighbour, expires: now + BASELINE_LIFE })
    }
}

pub(super) struct Prober {
    pub(super) proof: Proof,
    /// When the next round is.
    pub(super) due: Instant,
    pub(super) baseline: Option<Baseline>,
    /// The neighbour that is pinged, once one has answered.
    target: Option<IpAddr>,
    echo: Option<Echo>,
    /// Until one answers, the neighbours are tried in turn.
    turn: usize,
}

impl Prober {
    pub(super) fn new(now: Instant, is_zero_copy: bool, baseline: Option<Baseline>) -> Self {
        let baseline = baseline.filter(|baseline| baseline.expires > now);
        let (proof, target) =
            (Proof::new(is_zero_copy, baseline.is_some()), baseline.map(|one| one.neighbour));
        Self { proof, due: now, baseline, target, echo: None, turn: 0 }
    }

    /// Whether its baseline has become too old to rely on.
    pub(super) fn is_outdated(&self, now: Instant) -> bool {
        self.baseline.is_some_and(|baseline| baseline.expires <= now)
    }

    pub(super) fn read_answers(&mut self) {
        for (probe, sender) in self.echo.iter().flat_map(Echo::replies) {
            if *self.target.get_or_insert(sender) == sender {
                self.proof.on_answer(probe);
            }
        }
    }

    /// Sends the kernel's probes, and returns the frames that a worker is to send. `neighbours` holds
    /// the rail's next hops whose Ethernet addresses are known.
    pub(super) fn probe(
        &mut self,
        site: &RailInterface,
        neighbours: &HashMap<IpAddr, Mac>,
    ) -> Option<Vec<Vec<u8>>> {
        self.turn += 1;
        let in_turn = || {
            let mut all = Vec::from_iter(neighbours.keys().copied());
            all.sort_unstable();
            all.get(self.turn.checked_rem(all.len())?).copied()
        };
        let to = self.target.or_else(in_turn)?;
        let (own, mac) = (site.link.mac?, *neighbours.get(&to)?);
        if self.echo.is_none() {
            self.echo = Echo::open(site, to, rand::random()).ok();
        }
        let (echo, mut frames) = (self.echo.as_mut()?, Vec::new());
        for &probe in self.proof.probes() {
            match probe {
                Probe::KernelSmall | Probe::KernelFull => echo.send(probe, to),
                Probe::XdpSmall | Probe::XdpFull => {
                    frames.extend(echo.frame(probe, own, (mac, to)))
                }
            }
        }
        Some(frames)
    }
}
