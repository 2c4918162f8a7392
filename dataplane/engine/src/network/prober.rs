//! Pings an `xdp` rail's neighbours, through the kernel and through AF_XDP, for the rail's
//! [`ModeValidation`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use senic_config::Config;
use senic_host::{Mac, Netlink};
use senic_nic::{Echo, Probe, RailInterface};
use senic_transport::Instant;

use super::validation::ModeValidation;

/// How long to wait for an answer to the baseline's ping. The whole time passes only if no
/// neighbour answers.
const BASELINE_TIMEOUT: Duration = Duration::from_millis(200);

/// How long a baseline is trusted to describe the network.
const BASELINE_LIFETIME: Duration = Duration::from_secs(120);

/// The most peer addresses whose next hops are looked up for a baseline.
const MAX_LOOKUPS: usize = 256;
/// The most next hops that are pinged for a baseline.
const MAX_NEIGHBOURS: usize = 8;

/// A neighbour that answered a full-size ping before the XDP program was attached. The answer shows
/// that the network worked, so that later loss can be blamed on XDP.
#[derive(Clone, Copy)]
pub(super) struct Baseline {
    neighbour: IpAddr,
    expires: Instant,
}

impl Baseline {
    /// Pings the rail's next hops, and blocks until one answers. Returns `None` if none does within
    /// [`BASELINE_TIMEOUT`].
    pub(super) fn measure(
        now: Instant,
        netlink: &Netlink,
        interface: &RailInterface,
        config: &Config,
    ) -> Option<Self> {
        let addresses = config.peers.iter().flat_map(|peer| &peer.addresses).take(MAX_LOOKUPS);
        let mut neighbours = Vec::new();
        for &to in addresses.filter(|_| interface.link.running) {
            let hops = interface
                .local_address_for(to)
                .map(|from| netlink.next_hops(interface.link.index, from, to.ip()));
            for hop in hops.into_iter().flatten() {
                neighbours.extend(Some(hop).filter(|hop| !neighbours.contains(hop)));
            }
            if neighbours.len() >= MAX_NEIGHBOURS {
                break;
            }
        }
        let mut echo = Echo::open(interface, *neighbours.first()?, rand::random()).ok()?;
        let neighbour = echo.first_to_answer(&neighbours, BASELINE_TIMEOUT)?;
        Some(Self { neighbour, expires: now + BASELINE_LIFETIME })
    }
}

/// Sends the pings for the validation of one rail's mode, and counts the answers.
pub(super) struct Prober {
    pub(super) validation: ModeValidation,
    /// When the next round is due.
    pub(super) due: Instant,
    /// The baseline that the validation relies on. `None` if there was none, or it had expired.
    pub(super) baseline: Option<Baseline>,
    /// The neighbour that is pinged: the baseline's, or else the first to answer. `None` until
    /// then.
    target: Option<IpAddr>,
    /// The ICMP socket. `None` until the first ping.
    echo: Option<Echo>,
    /// Counts the rounds of pings, to try the neighbours in turn until one answers.
    round: usize,
}

impl Prober {
    pub(super) fn new(now: Instant, is_zero_copy: bool, baseline: Option<Baseline>) -> Self {
        let baseline = baseline.filter(|baseline| baseline.expires > now);
        let (validation, target) = (
            ModeValidation::new(is_zero_copy, baseline.is_some()),
            baseline.map(|baseline| baseline.neighbour),
        );
        Self { validation, due: now, baseline, target, echo: None, round: 0 }
    }

    /// Whether the baseline has become too old to rely on.
    pub(super) fn is_outdated(&self, now: Instant) -> bool {
        self.baseline.is_some_and(|baseline| baseline.expires <= now)
    }

    /// Passes the target's answers to the validation, and ignores those of other neighbours.
    pub(super) fn read_answers(&mut self) {
        for (probe, sender) in self.echo.iter().flat_map(Echo::replies) {
            if *self.target.get_or_insert(sender) == sender {
                self.validation.on_answer(probe);
            }
        }
    }

    /// Sends this round's pings through the kernel, and returns the frames that a worker is to send
    /// through AF_XDP. `neighbours` holds the rail's next hops whose Ethernet addresses are known.
    /// Returns `None` if no ping can be sent.
    pub(super) fn probe(
        &mut self,
        interface: &RailInterface,
        neighbours: &HashMap<IpAddr, Mac>,
    ) -> Option<Vec<Vec<u8>>> {
        self.round += 1;
        let in_turn = || {
            let mut all = Vec::from_iter(neighbours.keys().copied());
            all.sort_unstable();
            all.get(self.round.checked_rem(all.len())?).copied()
        };
        let to = self.target.or_else(in_turn)?;
        let (own_mac, mac) = (interface.link.mac?, *neighbours.get(&to)?);
        if self.echo.is_none() {
            self.echo = Echo::open(interface, to, rand::random()).ok();
        }
        let (echo, mut frames) = (self.echo.as_mut()?, Vec::new());
        for &probe in self.validation.probes() {
            match probe {
                Probe::KernelSmall | Probe::KernelFull => echo.send(probe, to),
                Probe::XdpSmall | Probe::XdpFull => {
                    frames.extend(echo.frame(probe, own_mac, (mac, to)))
                }
            }
        }
        Some(frames)
    }
}
