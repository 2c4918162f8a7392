//! Why a rail cannot use AF_XDP, with the next step for its operator.

use std::io;

use senic_config::{XdpOptions, plain, shell_word};
use senic_ebpf::{MAX_QUEUES, Program};
use senic_host::{Obstacle, XdpNic};

use super::sizes::Sizes;
use crate::RailInterface;

/// Why a rail cannot use AF_XDP. In the messages, "it" is the rail's interface.
#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("it is a bond, whose members' packets reach no AF_XDP socket; make each member a rail")]
    Bond,
    /// The driver refused the program. The text holds the driver's own message, and any NIC
    /// settings that are known to prevent XDP.
    #[error("its driver refuses XDP: {0}")]
    Refused(String),
    /// Copy mode was not wanted. Holds the cause if the driver has zero-copy mode and refused it.
    #[error("{}", .0.as_deref().unwrap_or("its driver has no zero-copy mode"))]
    NoZeroCopy(Option<String>),
    #[error("it has over {MAX_QUEUES} receive queues; lower them with `ethtool -L`")]
    TooManyQueues,
    /// Holds the direction ("receive" or "transmit") and the number of queues.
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
    /// Holds the step that failed and the system's error.
    #[error("cannot {0}: {1}")]
    Other(&'static str, io::Error),
}

impl XdpError {
    /// Returns a function that converts an error from `step`, for steps whose error numbers need no
    /// special explanation. `EPERM` becomes [`Self::Privilege`].
    pub fn at(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| match error.raw_os_error() {
            Some(libc::EPERM) => Self::Privilege,
            _ => Self::Other(step, error),
        }
    }

    /// Explains a failure to set up or bind an AF_XDP socket.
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

    /// Explains a failure to attach the XDP program. Drivers return `EINVAL` or `EOPNOTSUPP`
    /// whatever the cause, so this asks the kernel for the driver's message and checks the NIC's
    /// settings.
    pub(super) fn from_attach(
        error: io::Error,
        program: &mut Program,
        iface: &RailInterface,
        native: bool,
    ) -> Self {
        match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => return Self::Occupied,
            Some(libc::EPERM) => return Self::Privilege,
            _ => {}
        }
        let driver_message = program
            .descriptor()
            .and_then(|fd| senic_host::xdp_refusal(iface.link.index, fd, native));
        let mut text = driver_message.ok().flatten().map_or(error.to_string(), plain);
        let nic = XdpNic::read(&iface.interface, &iface.link);
        for Obstacle { cause, fix } in nic.obstacles(&shell_word(&iface.interface)) {
            text += &format!("; {cause}: run `{fix}`");
        }
        Self::Refused(text)
    }
}
