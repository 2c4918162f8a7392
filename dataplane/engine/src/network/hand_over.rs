//! Passes the rails from one daemon to the next.
//!
//! The kernel sockets pass as descriptors, and so do the links of the XDP and tc programs. The new daemon
//! puts its own programs into those, so the filter never lapses.
//!
//! AF_XDP sockets do not pass: before Linux 6.4, the rings of a bound one cannot be mapped again. An `xdp`
//! rail runs on its kernel sockets until the old daemon has exited and the NIC's queues are free.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

use senic_config::Backend;
use senic_ebpf::{TcAttachment, TcHook};
use senic_ipc::hand_over::{DocumentSender, Files};
use senic_nic::{RailInterface, XdpAttachment};
use senic_transport::Instant;
use tracing::warn;

use super::Network;
use super::follow::Retry;
use super::rail::{BackendState, UdpState};
use super::tc::TcNic;
use super::xdp::IdleDevice;
use crate::hand_over::format::{NetworkInventory, RailRecord, TcHookRecord, TcRecord, XdpRecord};
use crate::with_context;

/// What the previous daemon still holds.
pub(super) struct Inherited {
    /// By interface index: the kernel sockets of its rails, and whether they let the kernel choose the
    /// interface.
    sockets: HashMap<u32, (Vec<OwnedFd>, bool)>,
    has_dpdk: bool,
    /// The interfaces whose tc programs are still the previous daemon's.
    tc: Vec<u32>,
}

impl Inherited {
    /// The sockets on an interface, if the previous daemon uses that.
    pub(super) fn sockets(&self, interface_index: u32) -> Option<&[OwnedFd]> {
        self.sockets.get(&interface_index).map(|(sockets, _)| &sockets[..])
    }

    /// Makes `interface` say how its inherited sockets were opened.
    pub(super) fn describe_sockets(&self, interface: &mut RailInterface) {
        if let Some(&(_, lets_kernel_choose)) = self.sockets.get(&interface.link.index) {
            interface.lets_kernel_choose = lets_kernel_choose;
        }
    }
}

/// The old daemon's side.
impl Network {
    pub(crate) fn inventory(&self, sender: &mut DocumentSender) -> io::Result<NetworkInventory> {
        let mut inventory = NetworkInventory {
            rails: Vec::new(),
            xdp: Vec::new(),
            tc: Vec::new(),
            modes: self.xdp.modes.clone().into_iter().collect(),
            disabled: self.disabled.clone(),
            has_dpdk: senic_nic::is_dpdk_started(),
        };
        let idle = self.xdp.idle.iter().map(|(key, idle)| (key.clone(), idle.link, &idle.device));
        let mut devices = Vec::from_iter(idle);
        for (_, state) in self.open_rails() {
            let RailInterface { link, lets_kernel_choose, .. } = &state.interface;
            let sockets = state.sockets.iter().map(|socket| sender.attach(socket));
            inventory.rails.push(RailRecord {
                interface_index: link.index,
                lets_kernel_choose: *lets_kernel_choose,
                sockets: sockets.collect::<io::Result<_>>()?,
            });
            if let BackendState::Xdp(xdp) = &state.backend {
                devices.push((state.key(), link.index, &xdp.control.device));
            }
        }
        for (rail, interface_index, device) in devices {
            let XdpAttachment { ref link, added_queues, require_native } = device.attachment;
            let link = sender.attach(link)?;
            inventory.xdp.push(XdpRecord {
                rail,
                interface_index,
                link,
                added_queues,
                require_native,
            });
        }
        for (&interface_index, TcNic { name, attachment, .. }) in &self.tc.0 {
            let Some(attachment) = attachment else { continue };
            let hook = match attachment.hook() {
                TcHook::Link(link) => TcHookRecord::Link(sender.attach(link)?),
                &TcHook::Filter(handle) => TcHookRecord::Filter(handle),
            };
            inventory.tc.push(TcRecord { interface: name.clone(), interface_index, hook });
        }
        Ok(inventory)
    }

    /// Makes sure that dropping the network detaches none of the next daemon's programs.
    pub(crate) fn leave_programs(&mut self) {
        self.tc.0.drain().filter_map(|(_, nic)| nic.attachment).for_each(TcAttachment::leave);
    }
}

/// The new daemon's side.
impl Network {
    /// Takes the old daemon's descriptors, before any rail is opened. Nothing changes for that daemon.
    pub(crate) fn inherit(
        &mut self,
        inventory: &NetworkInventory,
        files: &mut Files,
    ) -> io::Result<()> {
        if !(inventory.xdp.is_empty() && inventory.tc.is_empty()) {
            self.filter.program().map_err(|error| with_context("cannot load the filter", error))?;
        }
        let mut sockets = HashMap::<_, (Vec<_>, _)>::new();
        for rail in &inventory.rails {
            let (all, lets_kernel_choose) = sockets.entry(rail.interface_index).or_default();
            *lets_kernel_choose |= rail.lets_kernel_choose;
            for &socket in &rail.sockets {
                all.push(files.take(socket)?);
            }
        }
        for record in &inventory.xdp {
            let &XdpRecord { interface_index, link, added_queues, require_native, .. } = record;
            let link = files.take(link)?.into();
            let device = XdpAttachment { link, added_queues, require_native }.into();
            let idle = IdleDevice { link: interface_index, device, baseline: None };
            self.xdp.idle.insert(record.rail.clone(), idle);
            sockets.entry(interface_index).or_default();
        }
        for TcRecord { interface, interface_index, hook } in &inventory.tc {
            let hook = match *hook {
                TcHookRecord::Link(link) => TcHook::Link(files.take(link)?.into()),
                TcHookRecord::Filter(handle) => TcHook::Filter(handle),
            };
            let attachment = Some(TcAttachment::new((interface, *interface_index), hook));
            let (name, addresses) = (interface.clone(), Default::default());
            let nic = TcNic { name, addresses, attachment, handle: 0 };
            self.tc.0.insert(*interface_index, nic);
        }
        self.xdp.modes.extend(inventory.modes.iter().cloned());
        self.disabled.clone_from(&inventory.disabled);
        let tc = self.tc.0.keys().copied().collect();
        self.inherited = Some(Inherited { sockets, has_dpdk: inventory.has_dpdk, tc });
        Ok(())
    }

    /// Puts this daemon's programs in the place of the old one's. Where that fails, the regular checks
    /// attach them anew.
    pub(crate) fn take_over_programs(&mut self) {
        let (Some(inherited), Ok(program)) = (&self.inherited, self.filter.program()) else {
            return;
        };
        let warn = |name: &str, error: &io::Error| {
            warn!("rail {name}: cannot replace the filter: {error}")
        };
        self.xdp.idle.retain(|(name, _), idle| {
            program
                .take_over(&idle.device.attachment.link)
                .inspect_err(|error| warn(name, error))
                .is_ok()
        });
        for (_, nic) in self.tc.0.iter_mut().filter(|(index, _)| inherited.tc.contains(index)) {
            let replaced = nic.attachment.iter_mut().try_for_each(|old| program.take_over_tc(old));
            replaced.unwrap_or_else(|error| warn(&nic.name, &error));
        }
    }

    /// Whether DPDK cannot start before the old daemon has exited.
    pub(crate) fn waits_for_dpdk(&self) -> bool {
        self.inherited.as_ref().is_some_and(|inherited| inherited.has_dpdk)
    }

    /// Attaches the tc programs that have waited, and lets the rails try XDP.
    pub(crate) fn on_predecessor_exit(&mut self, now: Instant) {
        self.inherited = None;
        for (&index, TcNic { name, attachment, handle, .. }) in &mut self.tc.0 {
            if let (None, Ok(program)) = (&attachment, self.filter.program()) {
                // After a failure, the next check reopens the interface's rails and says why.
                *attachment = program.attach_tc((name, index), *handle).ok();
            }
        }
        self.poll_at = now;
        for state in self.rails.iter_mut().flatten() {
            if let BackendState::Udp(UdpState { awaits_xdp: true, retry, .. }) = &mut state.backend
            {
                *retry = Some(Retry::soon(now));
            }
        }
    }

    /// Names each rail that is configured for XDP and has stayed on its kernel sockets, with the cause.
    pub(crate) fn xdp_failures(&self) -> impl Iterator<Item = String> {
        self.open_rails().filter_map(|(id, state)| match (&state.backend, state.entry.backend) {
            (BackendState::Udp(UdpState { fallback: Some(cause), .. }), Backend::Xdp) => {
                Some(format!("rail {} uses udp and not xdp: {cause}", self.name(id)))
            }
            _ => None,
        })
    }

    /// Whether the old daemon has yet to exit, or a rail has yet to try XDP. Until then no program is
    /// detached.
    pub(crate) fn is_taking_over(&self) -> bool {
        let awaits_xdp =
            |backend| matches!(backend, &BackendState::Udp(UdpState { awaits_xdp: true, .. }));
        self.inherited.is_some() || self.open_rails().any(|(_, state)| awaits_xdp(&state.backend))
    }
}
