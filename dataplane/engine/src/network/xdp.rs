//! Opens and closes `xdp` rails so that their NICs' links are reset as seldom as can be.
//!
//! Attaching or detaching a program resets the link on many drivers. A network manager then removes
//! the NIC's address, which closes the rail. If that detached the program, it would go on for ever.
//! So a closed rail's device is kept for the rail's return, and what has failed is not tried again.

use std::collections::HashMap;

use senic_config::{Backend, Config};
use senic_ebpf::Program;
use senic_host::Netlink;
use senic_nic::{Rail, RailInterface, UdpRail, XdpControl, XdpDevice, XdpError, XdpSetup};
use senic_transport::Instant;
use senic_wire::RailId;

use super::modes::Modes;
use super::prober::{Baseline, Prober};
use super::rail::{RailKey, is_place_of};

/// The control thread's part of an open `xdp` rail.
pub(super) struct XdpState {
    pub(super) control: XdpControl,
    /// None once the mode has passed its proof.
    pub(super) prober: Option<Prober>,
    /// Why a driver that has zero-copy mode is in copy mode.
    pub(super) zero_copy_failure: Option<String>,
}

/// Why a rail is not on XDP.
#[derive(Clone)]
pub(super) enum Refusal {
    /// Another try may find the NIC's queues released.
    QueueBusy,
    /// Another try may find the other program gone.
    Occupied,
    Lasting(String),
}

/// What opening a rail on XDP depends on.
#[derive(Clone, Copy)]
pub(super) struct Opening<'a> {
    pub(super) now: Instant,
    pub(super) entry: &'a senic_config::Rail,
    pub(super) site: &'a RailInterface,
    pub(super) config: &'a Config,
    pub(super) netlink: &'a Netlink,
    /// Set for a retry, which must not hold the control thread up by waiting for a queue.
    pub(super) is_retry: bool,
}

#[derive(Default)]
pub(super) struct XdpNics {
    /// The devices of rails that are closed.
    idle: HashMap<RailKey, Idle>,
    /// By link and MTU.
    modes: HashMap<(u32, usize), Modes>,
}

struct Idle {
    link: u32,
    device: XdpDevice,
    baseline: Option<Baseline>,
}

impl XdpNics {
    pub(super) fn modes(&mut self, site: &RailInterface) -> &mut Modes {
        self.modes.entry((site.link.index, site.link.mtu)).or_default()
    }

    /// Lets the NIC try every mode again.
    pub(super) fn forget_failures(&mut self, link: u32) {
        self.modes.retain(|&(index, _), _| index != link);
    }

    /// Takes each worker's socket out of `kernel`, unless it fails. `cores` are the workers'.
    pub(super) fn open(
        &mut self,
        opening: Opening,
        (id, cores): (RailId, &[usize]),
        program: &mut Program,
        kernel: &mut Vec<UdpRail>,
    ) -> Result<(XdpState, Vec<Rail>), Refusal> {
        let Idle { device, baseline, .. } = self.take_device(opening, program)?;
        let setup = self.setup(opening);
        let started = XdpControl::start(device, (id, cores), &setup, program, kernel);
        let (control, rails) = started.map_err(|error| self.give_up(opening.site, &error))?;
        let failure = self.modes(opening.site).zero_copy_failure();
        let state = XdpState {
            prober: Some(Prober::new(opening.now, control.is_zero_copy(), baseline)),
            zero_copy_failure: failure.or(control.zero_copy_error().map(String::from)),
            control,
        };
        Ok((state, rails))
    }

    /// Gets a device ready beside a rail that runs on `udp` meanwhile.
    pub(super) fn prepare(
        &mut self,
        opening: Opening,
        program: &mut Program,
    ) -> Result<(), Refusal> {
        let idle = self.take_device(opening, program)?;
        self.idle.insert(opening.place(), idle);
        Ok(())
    }

    /// `rails` are the parts that the workers have given back.
    pub(super) fn close(
        &mut self,
        place: RailKey,
        link: u32,
        state: XdpState,
        program: &mut Program,
        rails: Vec<Rail>,
    ) {
        let baseline = state
            .prober
            .filter(|prober| !prober.proof.is_proven())
            .and_then(|prober| prober.baseline);
        self.idle
            .insert(place, Idle { link, device: state.control.stop(program, rails), baseline });
    }

    /// Detaches from the NICs that are gone, or that no rail of the configuration will ask for.
    pub(super) fn release_unwanted(&mut self, config: &Config, netlink: &Netlink) {
        self.idle.retain(|place, idle| {
            let may_use_xdp =
                |entry: &&senic_config::Rail| matches!(entry.backend, Backend::Auto | Backend::Xdp);
            config.rails.iter().filter(may_use_xdp).any(|entry| is_place_of(place, entry))
                && netlink.link(&place.0).is_ok_and(|link| link.index == idle.link)
        });
    }

    fn setup<'a>(&mut self, Opening { entry, site, is_retry, .. }: Opening<'a>) -> XdpSetup<'a> {
        let zero_copy = !entry.xdp.copy_mode && self.modes(site).zero_copy_failure().is_none();
        XdpSetup {
            site,
            options: entry.xdp,
            native: entry.backend == Backend::Auto,
            zero_copy,
            waits_for_queues: !is_retry,
        }
    }

    /// The rail's own device from before, or else a new one.
    fn take_device(&mut self, opening: Opening, program: &mut Program) -> Result<Idle, Refusal> {
        let Opening { now, site, config, netlink, .. } = opening;
        let kept = self.idle.remove(&opening.place()).filter(|idle| idle.link == site.link.index);
        if let Some(reason) = self.modes(site).xdp_failure() {
            return Err(Refusal::Lasting(reason.into()));
        }
        let setup = self.setup(opening);
        let Some(mut idle) = kept else {
            // A socket would find the queues busy, and hide the cause.
            if netlink.link(&site.interface).is_ok_and(|link| link.xdp_program.is_some()) {
                return Err(Refusal::Occupied);
            }
            let baseline = Baseline::take(now, netlink, site, config);
            return Ok(Idle {
                link: site.link.index,
                device: XdpDevice::open(&setup, program)?,
                baseline,
            });
        };
        match idle.device.adapt(&setup) {
            Ok(()) => Ok(idle),
            Err(XdpError::QueueBusy) => {
                self.idle.insert(opening.place(), idle);
                Err(Refusal::QueueBusy)
            }
            Err(error) => Err(self.give_up(site, &error)),
        }
    }

    /// For a failure that has cost the NIC its program, and so perhaps its link.
    fn give_up(&mut self, site: &RailInterface, error: &XdpError) -> Refusal {
        self.modes(site).give_up(error.to_string());
        Refusal::Lasting(error.to_string())
    }
}

impl Opening<'_> {
    fn place(&self) -> RailKey {
        (self.site.interface.clone(), self.entry.address)
    }
}

impl From<XdpError> for Refusal {
    fn from(error: XdpError) -> Self {
        match error {
            XdpError::QueueBusy => Self::QueueBusy,
            XdpError::Occupied => Self::Occupied,
            other => Self::Lasting(other.to_string()),
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::QueueBusy => XdpError::QueueBusy.fmt(f),
            Self::Occupied => XdpError::Occupied.fmt(f),
            Self::Lasting(reason) => f.write_str(reason),
        }
    }
}
