//! Opens and closes `xdp` rails so that their NICs' links are reset as seldom as possible.
//!
//! Attaching or detaching a program resets the link on many drivers. A network manager then removes
//! the NIC's address, which closes the rail. If closing detached the program, the cycle would
//! repeat for ever. So a closed rail's device stays attached until the rail is reopened, and a mode
//! that has failed is not tried again.

use std::collections::HashMap;

use senic_config::{Backend, Config, XdpOptions};
use senic_ebpf::Program;
use senic_host::Netlink;
use senic_nic::{Rail, RailInterface, UdpRail, XdpControl, XdpDevice, XdpError, XdpSetup};
use senic_transport::Instant;
use senic_wire::RailId;
use tracing::warn;

use super::modes::ModeHistory;
use super::prober::{Baseline, Prober};
use super::rail::{RailKey, key_matches};

/// The control thread's part of an open `xdp` rail.
pub(super) struct XdpState {
    pub(super) control: XdpControl,
    /// Validates the rail's mode. `None` once the mode has passed.
    pub(super) prober: Option<Prober>,
    /// Why zero-copy mode could not be opened or failed validation. `None` if the rail is in
    /// zero-copy mode, if its driver has no such mode, or if `copy_mode` is configured.
    pub(super) zero_copy_failure: Option<String>,
}

/// Why a rail cannot use XDP.
#[derive(Clone)]
pub(super) enum XdpUnavailable {
    /// Another AF_XDP socket holds a queue of the NIC. A retry may find the queue released.
    QueueBusy,
    /// Another XDP program is attached to the NIC. A retry may find that program gone.
    Occupied,
    /// The NIC has no zero-copy mode, and kernel sockets are faster than copy mode.
    NoZeroCopy,
    /// A failure that a retry would not cure, with its message.
    Permanent(String),
}

/// The arguments that all steps of opening a rail on XDP share.
#[derive(Clone, Copy)]
pub(super) struct OpenContext<'a> {
    pub(super) now: Instant,
    /// The rail's entry in the configuration.
    pub(super) entry: &'a senic_config::Rail,
    pub(super) interface: &'a RailInterface,
    pub(super) config: &'a Config,
    pub(super) netlink: &'a Netlink,
    /// An earlier attempt has failed. A retry must not block the control thread by waiting for a
    /// queue.
    pub(super) is_retry: bool,
}

/// The XDP state of the NICs that outlasts the closing of a rail.
#[derive(Default)]
pub(super) struct XdpNics {
    /// The devices that have the program attached and no open rail: those of closed rails, and those
    /// prepared for a rail that is about to move from `udp` to XDP.
    pub(super) idle: HashMap<RailKey, IdleDevice>,
    /// Which modes have failed, by interface index and MTU.
    pub(super) modes: HashMap<(u32, usize), ModeHistory>,
}

/// An XDP device that no open rail uses.
pub(super) struct IdleDevice {
    /// The index of the interface that the device is attached to.
    pub(super) link: u32,
    pub(super) device: XdpDevice,
    /// The neighbour that answered before the program was attached, for the next validation. `None`
    /// if none answered, or if a mode has since been proven.
    pub(super) baseline: Option<Baseline>,
}

impl XdpNics {
    /// The record of failed modes for this NIC at its current MTU.
    pub(super) fn modes(&mut self, interface: &RailInterface) -> &mut ModeHistory {
        self.modes.entry((interface.link.index, interface.link.mtu)).or_default()
    }

    /// Lets the NIC with the interface index `link` try every mode again.
    pub(super) fn forget_failures(&mut self, link: u32) {
        self.modes.retain(|&(index, _), _| index != link);
    }

    /// Opens a rail on XDP, and returns the control thread's part and each worker's part. On
    /// success, `kernel_sockets` are moved into the workers' parts, where they carry the packets that
    /// do not go through AF_XDP.
    /// `cores` are the cores of the rail's workers.
    pub(super) fn open(
        &mut self,
        context: OpenContext,
        (id, cores): (RailId, &[usize]),
        program: &mut Program,
        kernel_sockets: &mut Vec<UdpRail>,
    ) -> Result<(XdpState, Vec<Rail>), XdpUnavailable> {
        let IdleDevice { device, baseline, .. } = self.take_device(context, program)?;
        let setup = self.setup(context);
        let started = XdpControl::start(device, (id, cores), &setup, program, kernel_sockets);
        let (control, rails) =
            started.map_err(|error| self.rule_out_xdp(context.interface, &error))?;
        let failure = self.modes(context.interface).zero_copy_failure();
        let state = XdpState {
            prober: Some(Prober::new(context.now, control.is_zero_copy(), baseline)),
            zero_copy_failure: failure.or(control.zero_copy_error().map(String::from)),
            control,
        };
        Ok((state, rails))
    }

    /// Attaches a device for a rail that is still running on `udp`, and keeps it for when the rail
    /// is reopened.
    pub(super) fn prepare(
        &mut self,
        context: OpenContext,
        program: &mut Program,
    ) -> Result<(), XdpUnavailable> {
        // A rail with the backend `xdp` has no tc program, so the XDP program must outlast a failure.
        let kept = self.idle.get(&context.key()).filter(|_| context.entry.backend == Backend::Xdp);
        let spare = kept.and_then(|idle| {
            let device = idle.device.attachment.try_clone().ok()?.into();
            Some(IdleDevice { link: idle.link, device, baseline: None })
        });
        let (idle, outcome) = match self.take_device(context, program) {
            Ok(idle) => (Some(idle), Ok(())),
            Err(unavailable) => (spare, Err(unavailable)),
        };
        self.idle.extend(idle.map(|idle| (context.key(), idle)));
        outcome
    }

    /// Gives a rail the idle device on its interface, which an earlier daemon's rail with another address
    /// may have had.
    pub(super) fn assign_idle(&mut self, interface: &RailInterface, entry: &senic_config::Rail) {
        let found = self.idle.extract_if(|_, idle| idle.link == interface.link.index).next();
        self.idle
            .extend(found.map(|(_, idle)| ((interface.interface.clone(), entry.address), idle)));
    }

    /// Stops a rail, and keeps its device for reuse. `link` is the interface index, and `rails` are
    /// the parts that the workers have returned.
    pub(super) fn close(
        &mut self,
        key: RailKey,
        link: u32,
        state: XdpState,
        program: &mut Program,
        rails: Vec<Rail>,
    ) {
        let baseline = state
            .prober
            .filter(|prober| !prober.validation.is_proven())
            .and_then(|prober| prober.baseline);
        self.idle
            .insert(key, IdleDevice { link, device: state.control.stop(program, rails), baseline });
    }

    /// Attaches the program again to the idle devices that have lost it, and drops those for which
    /// that fails.
    pub(super) fn restore_idle(&mut self, netlink: &Netlink, program: &mut Program) {
        self.idle.retain(|(name, _), idle| {
            restore(&mut idle.device, (name, idle.link), netlink, program)
        });
    }

    /// Detaches from the NICs that are gone, or that no rail of the configuration will ask for.
    pub(super) fn release_unwanted(&mut self, config: &Config, netlink: &Netlink) {
        self.idle.retain(|key, idle| {
            let may_use_xdp =
                |entry: &&senic_config::Rail| matches!(entry.backend, Backend::Auto | Backend::Xdp);
            config.rails.iter().filter(may_use_xdp).any(|entry| key_matches(key, entry))
                && netlink.link(&key.0).is_ok_and(|link| link.index == idle.link)
        });
    }

    fn setup<'a>(&mut self, context: OpenContext<'a>) -> XdpSetup<'a> {
        let OpenContext { entry, interface, is_retry, .. } = context;
        let has_zero_copy_failed = self.modes(interface).zero_copy_failure().is_some();
        XdpSetup {
            interface,
            options: entry.xdp,
            require_native: entry.backend == Backend::Auto,
            zero_copy: !entry.xdp.copy_mode && !has_zero_copy_failed,
            allows_copy: has_zero_copy_failed || context.wants_copy_mode(),
            waits_for_queues: !is_retry,
        }
    }

    /// Returns the device that was kept for this rail, adapted to the current settings, or else
    /// opens a new one.
    fn take_device(
        &mut self,
        context: OpenContext,
        program: &mut Program,
    ) -> Result<IdleDevice, XdpUnavailable> {
        let OpenContext { now, interface, config, netlink, .. } = context;
        let kept =
            self.idle.remove(&context.key()).filter(|idle| idle.link == interface.link.index);
        if let Some(reason) = self.modes(interface).xdp_failure() {
            return Err(XdpUnavailable::Permanent(reason.into()));
        }
        let setup = self.setup(context);
        let features = senic_host::xdp_features(interface.link.index);
        if !setup.allows_copy && features.is_ok_and(|features| !features.zero_copy) {
            return Err(XdpUnavailable::NoZeroCopy);
        }
        let Some(mut idle) = kept else {
            // Check for another program first: binding a socket would only report busy queues, and
            // hide the cause.
            if netlink.link(&interface.interface).is_ok_and(|link| link.xdp_program.is_some()) {
                return Err(XdpUnavailable::Occupied);
            }
            let baseline = Baseline::measure(now, netlink, interface, config);
            return Ok(IdleDevice {
                link: interface.link.index,
                device: XdpDevice::open(&setup, program)?,
                baseline,
            });
        };
        match idle.device.adapt(&setup) {
            Ok(()) => Ok(idle),
            Err(XdpError::QueueBusy) => {
                self.idle.insert(context.key(), idle);
                Err(XdpUnavailable::QueueBusy)
            }
            Err(error @ XdpError::NoZeroCopy(_)) => Err(error.into()),
            Err(error) => Err(self.rule_out_xdp(interface, &error)),
        }
    }

    /// Rules XDP out for this NIC. Call this after a failure that has detached the program, and so
    /// may have reset the link.
    fn rule_out_xdp(&mut self, interface: &RailInterface, error: &XdpError) -> XdpUnavailable {
        self.modes(interface).rule_out_xdp(error.to_string());
        XdpUnavailable::Permanent(error.to_string())
    }
}

impl OpenContext<'_> {
    /// Whether the rail is to use copy mode, and not kernel sockets, on a NIC without zero-copy mode.
    fn wants_copy_mode(&self) -> bool {
        let XdpOptions { copy_mode, busy_poll, threaded_napi, .. } = self.entry.xdp;
        self.entry.backend == Backend::Xdp
            || copy_mode
            || busy_poll
            || threaded_napi
            || has_subnet_conflict(self.netlink, self.config, &self.interface.interface)
    }

    fn key(&self) -> RailKey {
        (self.interface.interface.clone(), self.entry.address)
    }
}

/// Attaches the program to the device's interface again if somebody has detached it. Returns false if
/// that fails.
pub(super) fn restore(
    device: &mut XdpDevice,
    (name, index): (&str, u32),
    netlink: &Netlink,
    program: &mut Program,
) -> bool {
    if !netlink
        .link(name)
        .is_ok_and(|link| link.index == index && link.xdp_program != Some(program.id))
    {
        return true;
    }
    warn!("rail {name}: the XDP program was detached, and is being attached again");
    device.reattach(index, program).is_ok()
}

/// Whether another rail's interface is on the same IPv4 subnet as the interface `name`, on a host
/// that answers ARP for any of its addresses on any interface, or has a strict `rp_filter`. The peers
/// are then likely to be alike, and the kernel would use only one NIC of each. An `xdp` rail uses all.
pub(super) fn has_subnet_conflict(netlink: &Netlink, config: &Config, name: &str) -> bool {
    let subnets = |name: &str| {
        netlink.link(name).and_then(|link| netlink.subnets(link.index)).unwrap_or_default()
    };
    let own = subnets(name);
    let others = config
        .rails
        .iter()
        .filter_map(|rail| netlink.rail_interface(rail.interface.as_deref(), rail.address));
    let mut theirs = others.filter(|other| other != name).flat_map(|other| subnets(&other));
    theirs.any(|net| net.addr().is_ipv4() && own.iter().any(|own| own.contains(&net.addr())))
        && (!senic_host::has_strict_arp(name) || senic_host::has_strict_rp_filter(name))
}

impl XdpUnavailable {
    /// Whether a retry may succeed.
    pub(super) fn is_temporary(&self) -> bool {
        matches!(self, Self::QueueBusy | Self::Occupied)
    }
}

impl From<XdpError> for XdpUnavailable {
    fn from(error: XdpError) -> Self {
        match error {
            XdpError::QueueBusy => Self::QueueBusy,
            XdpError::Occupied => Self::Occupied,
            XdpError::NoZeroCopy(None) => Self::NoZeroCopy,
            other => Self::Permanent(other.to_string()),
        }
    }
}

impl std::fmt::Display for XdpUnavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::QueueBusy => XdpError::QueueBusy.fmt(f),
            Self::Occupied => XdpError::Occupied.fmt(f),
            Self::NoZeroCopy => XdpError::NoZeroCopy(None).fmt(f),
            Self::Permanent(reason) => f.write_str(reason),
        }
    }
}
