//! The systems under comparison, and the settings that each may choose its best from.

pub(crate) mod floor;
pub(crate) mod iperf;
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

const PORT: u16 = 9000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    SenicXdp,
    SenicUdp,
    SenicDpdk,
    SenicDaemon,
    /// The daemon, fed by `senicctl send`.
    SenicSend,
    Tcp,
    Tls,
    Udp,
    Floor,
    /// A check on `Tcp`.
    Iperf,
    /// The cipher alone.
    Aes,
}

impl Kind {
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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct System {
    pub(crate) kind: Kind,
    /// With veth's default offloads.
    pub(crate) offload: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tuning {
    pub(crate) threaded_napi: bool,
    /// Whether the application polls or blocks. senic has its own way.
    spin: Option<bool>,
    /// TCP may hold small writes back. Otherwise it has `TCP_NODELAY`.
    nagle: bool,
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let napi = if self.threaded_napi { "threaded NAPI" } else { "default" };
        let waiting = self.spin.map_or("", |spin| if spin { ", spinning" } else { ", blocking" });
        write!(f, "{napi}{waiting}{}", if self.nagle { ", Nagle" } else { "" })
    }
}

impl System {
    pub(crate) fn name(self) -> String {
        let name = match self.kind {
            Kind::SenicXdp => "senic-xdp",
            Kind::SenicUdp => "senic-udp",
            Kind::SenicDaemon => "senic-daemon",
            Kind::SenicDpdk => "senic-dpdk",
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

    pub(crate) fn tunings(self, workload: Workload) -> Vec<Tuning> {
        let spins: &[_] = match self.kind {
            Kind::SenicDpdk | Kind::Aes => return vec![Tuning::default()],
            Kind::Tcp | Kind::Tls | Kind::Udp | Kind::Floor => &[Some(true), Some(false)],
            _ => &[None],
        };
        let may_nagle = matches!((self.kind, workload), (Kind::Tcp | Kind::Tls, Workload::Rate(_)));
        let mut tunings = Vec::new();
        for threaded_napi in [true, false] {
            for &spin in spins {
                tunings.push(Tuning { threaded_napi, spin, nagle: false });
                tunings.extend(may_nagle.then_some(Tuning { threaded_napi, spin, nagle: true }));
            }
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
            Kind::SenicDaemon => senic::with_daemon(side, senic::run),
            Kind::SenicSend => senic::with_daemon(side, senic::send_files),
            Kind::Aes => sealed::alone(side),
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

    /// One step of spinning. A NAPI thread needs the core now and then.
    #[inline]
    fn relax(&self) {
        if self.trial.tuning.threaded_napi {
            std::thread::yield_now();
        }
    }
}
