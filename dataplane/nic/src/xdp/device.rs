//! The NIC resources of an `xdp` rail: the attached XDP program, and an AF_XDP socket on every
//! queue.
//!
//! Attaching or detaching a program resets the link on many drivers, and so may binding a socket.
//! Neither depends on an IP address. So a device outlives its rail, and serves the next one.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use senic_config::XdpOptions;
use senic_ebpf::{Link, MAX_QUEUES, Program};

use super::XdpError;
use super::sizes::Sizes;
use super::sockets::Sockets;
use crate::RailInterface;

/// How long to wait for the kernel to release a queue whose last socket has closed.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// The parameters for opening an [`XdpDevice`].
#[derive(Clone, Copy)]
pub struct XdpSetup<'a> {
    /// The rail's interface, addresses and ports.
    pub interface: &'a RailInterface,
    pub options: XdpOptions,
    /// Whether the driver must support XDP itself. If `false`, the kernel may fall back to generic
    /// XDP.
    pub require_native: bool,
    /// Whether to try zero-copy mode before copy mode.
    pub zero_copy: bool,
    /// Whether copy mode will do. If not, a NIC without zero-copy mode is an error.
    pub allows_copy: bool,
    /// Whether to wait up to two seconds for a queue that another socket holds.
    pub waits_for_queues: bool,
}

/// A NIC with the XDP program attached and AF_XDP sockets bound. Dropping it detaches the program.
pub struct XdpDevice {
    /// The sockets; `None` after a hand-over, or a failure to bind new ones. This field comes
    /// first so that the sockets close before the program is detached.
    pub(super) binding: Option<Binding>,
    pub attachment: XdpAttachment,
}

/// The XDP program's place on a NIC, which a hand-over passes on.
pub struct XdpAttachment {
    pub link: Link,
    /// How many queues the driver added when the program was attached, as `virtio_net` does.
    pub added_queues: u32,
    /// Whether the program was attached in the driver's mode alone.
    pub require_native: bool,
}

impl XdpAttachment {
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { link: self.link.as_fd().try_clone_to_owned()?.into(), ..*self })
    }
}

impl From<XdpAttachment> for XdpDevice {
    /// A device that gets its sockets from [`adapt`](Self::adapt).
    fn from(attachment: XdpAttachment) -> Self {
        Self { binding: None, attachment }
    }
}

/// The AF_XDP sockets that are bound to a NIC's queues.
pub(super) struct Binding {
    /// Each worker's sockets. Empty while the rail runs, because the workers own them then.
    pub(super) sockets: Vec<Sockets>,
    pub(super) is_zero_copy: bool,
    /// Why a driver that has zero-copy mode refused it.
    pub(super) zero_copy_error: Option<String>,
    /// The parameters that the sockets were bound with.
    params: BindParams,
}

/// Everything that a [`Binding`] depends on. If any of it changes, the sockets must be bound again.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BindParams {
    /// How many receive queues the NIC has without the XDP program.
    queues: u32,
    workers: usize,
    mtu: usize,
    /// Descriptors in each of the NIC's receive rings; `None` if the driver does not report that.
    nic_ring: Option<u32>,
    options: XdpOptions,
    /// Whether to try zero-copy mode.
    zero_copy: bool,
    allows_copy: bool,
}

impl XdpDevice {
    /// Binds the sockets and attaches the program. Attaching comes last, so that only a failure in
    /// the driver itself resets the link.
    pub fn open(setup: &XdpSetup, program: &mut Program) -> Result<Self, XdpError> {
        let iface = setup.interface;
        let mut binding = Binding::new(setup, BindParams::new(setup, 0)?)?;
        let link = program
            .attach(iface.link.index, setup.require_native)
            .map_err(|error| XdpError::from_attach(error, program, iface, setup.require_native))?;
        let added_queues = count_queues(iface)?.saturating_sub(binding.params.queues);
        binding.bind_added_queues(setup, added_queues)?;
        let attachment = XdpAttachment { link, added_queues, require_native: setup.require_native };
        Ok(Self { binding: Some(binding), attachment })
    }

    /// Attaches the program to the interface with index `link` again, after somebody has detached it.
    pub fn reattach(&mut self, link: u32, program: &mut Program) -> io::Result<()> {
        program.attach(link, self.attachment.require_native).map(|new| self.attachment.link = new)
    }

    /// Prepares the device for a new rail. Keeps the sockets if they match `setup`, and otherwise
    /// binds new ones.
    pub fn adapt(&mut self, setup: &XdpSetup) -> Result<(), XdpError> {
        let params = BindParams::new(setup, self.attachment.added_queues)?;
        self.binding.take_if(|old| old.params != params || old.sockets.len() != params.workers);
        if self.binding.is_none() {
            let mut binding = Binding::new(setup, params)?;
            binding.bind_added_queues(setup, self.attachment.added_queues)?;
            self.binding = Some(binding);
        }
        Ok(())
    }

    /// Whether `ethtool` has changed the number of queues or the size of their rings since the
    /// sockets were bound.
    pub fn needs_rebind(&self, iface: &RailInterface) -> bool {
        self.binding.as_ref().is_some_and(|Binding { params, is_zero_copy, .. }| {
            let queues = senic_host::receive_queues(&iface.interface);
            queues.is_ok_and(|queues| queues.used != params.queues + self.attachment.added_queues)
                || too_few_transmit_queues(iface).is_some()
                || *is_zero_copy && senic_host::receive_ring(&iface.interface) > params.nic_ring
        })
    }
}

impl BindParams {
    fn new(setup: &XdpSetup, added_queues: u32) -> Result<Self, XdpError> {
        let XdpSetup { interface: iface, options, zero_copy, allows_copy, .. } = *setup;
        let queues = count_queues(iface)?.saturating_sub(added_queues);
        if (queues as usize) < iface.shards {
            return Err(XdpError::TooFewQueues("receive", queues));
        }
        // Worker N sends on queue N, and the kernel drops in silence what a missing queue is given.
        if let Some(transmit) = too_few_transmit_queues(iface) {
            return Err(XdpError::TooFewQueues("transmit", transmit));
        }
        let nic_ring = senic_host::receive_ring(&iface.interface);
        Ok(Self {
            queues,
            workers: iface.shards,
            mtu: iface.link.mtu,
            nic_ring,
            options,
            zero_copy,
            allows_copy,
        })
    }

    fn sizes(&self, zero_copy: bool) -> Sizes {
        let per_worker = self.queues.div_ceil(self.workers as u32);
        if zero_copy {
            Sizes::zero_copy(self.mtu, per_worker, self.nic_ring)
        } else {
            Sizes::copy(self.mtu, per_worker)
        }
    }
}

impl Binding {
    /// Binds in zero-copy mode if that is requested and the driver accepts it, and otherwise in
    /// copy mode if that is allowed.
    fn new(setup: &XdpSetup, params: BindParams) -> Result<Self, XdpError> {
        let bind = |setup: &XdpSetup, is_zero_copy| {
            let sockets = (0..params.workers).map(|_| Sockets::new(params.options)).collect();
            let mut binding = Self { sockets, is_zero_copy, zero_copy_error: None, params };
            binding.add(setup, 0..params.queues, is_zero_copy).map(|()| binding)
        };
        // Before Linux 6.3 only an attempt shows whether the driver has zero-copy mode.
        let advertised = senic_host::xdp_features(setup.interface.link.index)
            .ok()
            .map(|features| features.zero_copy);
        let attempt = (params.zero_copy && advertised != Some(false)).then(|| bind(setup, true));
        let zero_copy_error = match attempt {
            Some(done @ (Ok(_) | Err(XdpError::QueueBusy))) => return done,
            None => None,
            Some(Err(XdpError::Other(..))) if advertised.is_none() => None,
            Some(Err(XdpError::Other(..))) if params.sizes(true).is_multi_buffer => {
                Some("its driver has no zero-copy mode for jumbo frames".into())
            }
            Some(Err(ref error)) => Some(error.to_string()),
        };
        if !setup.allows_copy {
            return Err(XdpError::NoZeroCopy(zero_copy_error));
        }
        // The sockets of a failed zero-copy attempt may still hold some of the queues.
        let waits_for_queues = setup.waits_for_queues || attempt.is_some();
        bind(&XdpSetup { waits_for_queues, ..*setup }, false)
            .map(|binding| Self { zero_copy_error, ..binding })
    }

    /// Binds the `count` queues that the driver added for the program, always in copy mode. Those
    /// queues vanish when the program is detached, perhaps before their sockets are released, so
    /// the driver must not hold the sockets' buffers.
    fn bind_added_queues(&mut self, setup: &XdpSetup, count: u32) -> Result<(), XdpError> {
        self.add(setup, self.params.queues..self.params.queues + count, false)
    }

    /// Binds a socket to each of `queues`, and assigns the queues to the workers round-robin.
    fn add(
        &mut self,
        setup: &XdpSetup,
        queues: Range<u32>,
        zero_copy: bool,
    ) -> Result<(), XdpError> {
        let (sizes, workers) = (self.params.sizes(zero_copy), self.params.workers);
        let deadline = Instant::now() + RELEASE_WAIT * u32::from(setup.waits_for_queues);
        for (worker, sockets) in self.sockets.iter_mut().enumerate() {
            let worker_queues =
                Vec::from_iter(queues.clone().filter(|&queue| queue as usize % workers == worker));
            let added = sockets.add(setup.interface.link.index, &worker_queues, sizes, deadline);
            added.map_err(|error| XdpError::from_bind(error, sizes, setup.options))?;
        }
        Ok(())
    }
}

/// The number of transmit queues, if the NIC has fewer of them than the rail has workers.
fn too_few_transmit_queues(iface: &RailInterface) -> Option<u32> {
    let transmit = senic_host::receive_queues(&iface.interface).ok()?.transmit;
    ((transmit as usize) < iface.shards).then_some(transmit)
}

/// The number of receive queues in use. Fails if the interface cannot carry an `xdp` rail.
fn count_queues(iface: &RailInterface) -> Result<u32, XdpError> {
    iface.link.mac.ok_or(XdpError::NotEthernet)?;
    if iface.link.is_bond {
        return Err(XdpError::Bond);
    }
    match senic_host::receive_queues(&iface.interface)
        .map_err(XdpError::at("count its queues"))?
        .used
    {
        queues if queues as usize > MAX_QUEUES => Err(XdpError::TooManyQueues),
        queues => Ok(queues),
    }
}
