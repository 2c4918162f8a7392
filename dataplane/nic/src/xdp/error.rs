//! Why a rail cannot use AF_XDP, with the next step for its operator.

use std::io;

use senic_config::{XdpOptions, plain, shell_word};
use senic_ebpf::{MAX_QUEUES, Program};
use senic_host::{Obstacle, XdpNic};

use super::sizes::Sizes;
use crate::RailInterface;

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("it is a bond, whose members' packets reach no AF_XDP socket; make each member a rail")]
    Bond,
    /// With the driver's own words, and any settings that are known to be in the way.
    #[error("its driver refuses XDP: {0}")]
    Refused(String),
    #[error("it has over {MAX_QUEUES} receive queues; lower them with `ethtool -L`")]
    TooManyQueues,
    #[error("it has fewer {0} queues ({1}) than workers; raise them with `ethtool -L`")]
    TooFewQueues(&'static str, u32),
    #[error("too few huge pages are free; raise `sysctl vm.nr_hugepages`")]
    HugePages,
    #[error("AF_XDP needs root, or CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF and CAP_PERFMON")]
    Privilege,
    #[error("another XDP program is attached, which `ip link show` names; remove it")]
    Occupied,
    #[error("jumbo frames over AF_XDP need Linux 6.6; lower its MTU to 3000")]
    JumboFrames,
    #[error("`busy_poll` needs Linux 5.11")]
    BusyPoll,
    #[error("packet memory is over the limit on locked memory; raise `ulimit -l`")]
    LockedMemory,
    #[error("another AF_XDP socket holds one of its queues")]
    QueueBusy,
    #[error("cannot {0}: {1}")]
    Other(&'static str, io::Error),
}

impl XdpError {
    /// Describes the failure of any step that has no causes of its own.
    pub fn at(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| match error.raw_os_error() {
            Some(libc::EPERM) => Self::Privilege,
            _ => Self::Other(step, error),
        }
    }

    pub(super) fn from_bind(error: io::Error, sizes: Sizes, options: XdpOptions) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOBUFS) => Self::LockedMemory,
            Some(libc::ENOMEM) if options.huge_pages => Self::HugePages,
            Some(libc::EBUSY) => Self::QueueBusy,
            Some(libc::EINVAL) if sizes.is_multi_buffer && !sizes.is_zero_copy => Self::JumboFrames,
            Some(libc::ENOPROTOOPT) if options.busy_poll => Self::BusyPoll,
            _ => Self::at("open an AF_XDP socket")(error),
        }
    }

    /// Drivers give `EINVAL` or `EOPNOTSUPP` for any cause, so the number says nothing.
    pub(super) fn from_attach(
        error: io::Error,
        program: &mut Program,
        site: &RailInterface,
        native: bool,
    ) -> Self {
        match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => return Self::Occupied,
            Some(libc::EPERM) => return Self::Privilege,
            _ => {}
        }
        let asked = program
            .descriptor()
            .and_then(|fd| senic_host::xdp_refusal(site.link.index, fd, native));
        let mut text = asked.ok().flatten().map_or(error.to_string(), plain);
        let nic = XdpNic::read(&site.interface, &site.link);
        for Obstacle { cause, fix } in nic.obstacles(&shell_word(&site.interface)) {
            text += &format!("; {cause}: run `{fix}`");
        }
        Self::Refused(text)
    }
}
