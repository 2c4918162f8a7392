//! The systems under comparison, and the settings (tunings) that are tried for each.

pub(crate) mod floor;
pub(crate) mod iperf;
mod ring_pair;
pub(crate) mod sealed;
mod senic;
mod tcp;
mod tls;
mod udp;

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Result, bail};
use senic_lab::Setup;
use serde::{Deserialize, Serialize};

use self::sealed::Sealed;
use crate::trial::Side;
use crate::workload::Workload;

/// The TCP, UDP or senic port of every networked system except iperf3.
const PORT: u16 = 9000;

/// An implementation that carries a workload.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// senic's engine embedded in the application, on the `xdp` backend.
    SenicXdp,
    /// The embedded engine on the `udp` backend.
    SenicUdp,
    /// The embedded engine on the `dpdk` backend, over memif.
    SenicDpdk,
    /// The embedded engine on the `dpdk` backend, over rings that hand buffers over without a copy.
    SenicEngine,
    /// An application that uses senic through `senicd`, with default settings. On the test network
    /// the daemon's worker has the application's core.
    SenicDaemon,
    /// Like `SenicDaemon`, with `backend = "xdp"`.
    SenicDaemonXdp,
    /// Like `SenicDaemon`, with `backend = "udp"`.
    SenicDaemonUdp,
    /// The daemon, fed by `senicctl send`.
    SenicSend,
    /// Kernel TCP, unencrypted.
    Tcp,
    /// Kernel TCP under rustls.
    Tls,
    /// AES-GCM on a kernel UDP socket. Nothing is acknowledged or resent, and the sender reads the
    /// receiver's progress from shared memory.
    Udp,
    /// Like `Udp`, on a bare AF_XDP socket: the least that AF_XDP can cost.
    Floor,
    /// iperf3, as an independent check on the result of `Tcp`.
    Iperf,
    /// The cipher alone, with no network.
    Aes,
}

impl Kind {
    /// The systems that `latency`, `bulk` and `rate` all measure.
    pub(crate) const COMMON: [Self; 7] = [
        Self::SenicDaemon,
        Self::SenicXdp,
        Self::SenicUdp,
        Self::Tcp,
        Self::Tls,
        Self::Udp,
        Self::Floor,
    ];

    pub(crate) fn runs_between_hosts(self) -> bool {
        matches!(self, Self::SenicDaemon | Self::SenicXdp | Self::SenicUdp | Self::Tcp | Self::Tls)
    }
}

/// One row of a result table: an implementation, with or without offloads.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct System {
    pub(crate) kind: Kind,
    /// Whether veth keeps its default offloads, and so passes 64 KB packets whole.
    pub(crate) offload: bool,
}

/// Settings that can change a system's speed. Each system is measured with the ones that suit it
/// best.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tuning {
    /// Whether the kernel's receive work runs in a NAPI thread on the receiving node's core.
    pub(crate) threaded_napi: bool,
    /// Whether the application busy-polls or blocks; `None` if the system has no such choice, as
    /// senic has its own wait policy.
    spin: Option<bool>,
    /// Whether TCP may hold small writes back (Nagle's algorithm). If not, `TCP_NODELAY` is set.
    nagle: bool,
    /// Whether rustls gets AES-GCM from aws-lc-rs, and not from ring.
    #[serde(default)]
    aws_lc: bool,
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let napi = if self.threaded_napi { "threaded NAPI" } else { "default" };
        let waiting = self.spin.map_or("", |spin| if spin { ", spinning" } else { ", blocking" });
        let nagle = if self.nagle { ", Nagle" } else { "" };
        write!(f, "{napi}{waiting}{nagle}{}", if self.aws_lc { ", aws-lc-rs" } else { "" })
    }
}

impl System {
    pub(crate) fn name(self) -> String {
        let name = match self.kind {
            Kind::SenicXdp => "senic-xdp",
            Kind::SenicUdp => "senic-udp",
            Kind::SenicDaemon => "senic-daemon",
            Kind::SenicDaemonXdp => "senic-daemon-xdp",
            Kind::SenicDaemonUdp => "senic-daemon-udp",
            Kind::SenicDpdk => "senic-dpdk",
            Kind::SenicEngine => "senic-engine",
            Kind::SenicSend => "senicctl-send",
            Kind::Iperf => "iperf3",
            Kind::Aes => "aes",
            Kind::Tcp => "tcp",
            Kind::Tls => "tcp-tls",
            Kind::Udp => "udp",
            Kind::Floor => "floor",
        };
        format!("{name}{}", if self.offload { "-offload" } else { "" })
    }

    /// Returns every tuning that is worth trying for this system and workload.
    pub(crate) fn tunings(self, workload: Workload) -> Vec<Tuning> {
        let spins: &[_] = match self.kind {
            Kind::SenicDpdk | Kind::SenicEngine | Kind::Aes => return vec![Tuning::default()],
            Kind::Tcp | Kind::Tls | Kind::Udp | Kind::Floor => &[Some(true), Some(false)],
            _ => &[None],
        };
        let may_nagle = matches!((self.kind, workload), (Kind::Tcp | Kind::Tls, Workload::Rate(_)));
        let mut tunings = Vec::new();
        for threaded_napi in [true, false] {
            for &spin in spins {
                let tuning = Tuning { threaded_napi, spin, ..Tuning::default() };
                tunings.push(tuning);
                tunings.extend(may_nagle.then_some(Tuning { nagle: true, ..tuning }));
            }
        }
        if self.kind == Kind::Tls {
            tunings.extend(tunings.clone().iter().map(|&ring| Tuning { aws_lc: true, ..ring }));
        }
        tunings
    }

    /// Sets one side up, and runs the trial's workload on it.
    pub(crate) fn run(self, side: &Side) -> Result<Vec<f64>> {
        let workload = side.trial.workload;
        match self.kind {
            Kind::SenicXdp => senic::embedded(side, &Setup::new("xdp", "")),
            Kind::SenicUdp => senic::embedded(side, &Setup::new("udp", "")),
            Kind::SenicDpdk => senic::embedded(side, &senic::memif(side)),
            Kind::SenicEngine => senic::embedded(side, &senic::ring_pair(side)?),
            Kind::SenicDaemon => senic::with_daemon(side, "auto", senic::run),
            Kind::SenicDaemonXdp => senic::with_daemon(side, "xdp", senic::run),
            Kind::SenicDaemonUdp => senic::with_daemon(side, "udp", senic::run),
            Kind::SenicSend => senic::with_daemon(side, "auto", senic::send_files),
            Kind::Aes => sealed::cipher_only(side),
            Kind::Iperf => bail!("iperf3 is a program of its own"),
            Kind::Tcp => workload.run(side, &mut tcp::Plain::new(tcp::Stream::open(side)?)),
            Kind::Tls => workload.run(side, &mut tls::Tls::new(side, tcp::Stream::open(side)?)?),
            Kind::Udp => workload.run(side, &mut Sealed::new(side, udp::Udp::open(side)?)?),
            Kind::Floor => workload.run(side, &mut Sealed::new(side, floor::Floor::open(side)?)?),
        }
    }
}

impl Side<'_> {
    fn address(&self, node: usize) -> SocketAddr {
        SocketAddr::new(self.lab.nodes[node].addresses[0], PORT)
    }

    fn spins(&self) -> bool {
        self.trial.tuning.spin == Some(true)
    }

    /// One step of a busy-wait. Yields the core if a NAPI thread shares it.
    #[inline]
    fn spin_once(&self) {
        if self.trial.tuning.threaded_napi {
            std::thread::yield_now();
        }
    }
}
