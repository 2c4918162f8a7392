//! What an `xdp` rail holds of its NIC: the attached program, and an AF_XDP socket on every queue.
//!
//! Attaching or detaching a program resets the link on many drivers, and so may binding a socket.
//! Neither depends on an IP address. So a device outlives its rail, and serves the next one.

use std::ops::Range;
use std::time::{Duration, Instant};

use senic_config::XdpOptions;
use senic_ebpf::{Attachment, MAX_QUEUES, Program};

use super::XdpError;
use super::sizes::Sizes;
use super::sockets::Sockets;
use crate::RailInterface;

/// How long to wait for the kernel to release a queue whose last socket has closed.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct XdpSetup<'a> {
    pub site: &'a RailInterface,
    pub options: XdpOptions,
    /// A driver that lacks XDP is a failure. Otherwise the kernel stands in for it.
    pub native: bool,
    /// Whether to try zero-copy mode before copy mode.
    pub zero_copy: bool,
    /// Whether to wait a moment for a queue that another socket holds.
    pub waits_for_queues: bool,
}

/// The program stays attached for as long as this lives.
pub struct XdpDevice {
    /// Dropped before the attachment.
    pub(super) binding: Option<Binding>,
    /// How many queues the driver added when the program was attached, as `virtio_net` does.
    added_queues: u32,
    _attachment: Attachment,
}

/// The sockets on a NIC's queues.
pub(super) struct Binding {
    /// By worker. Empty while the workers have them.
    pub(super) sockets: Vec<Sockets>,
    pub(super) is_zero_copy: bool,
    /// Why a driver that has zero-copy mode refused it.
    pub(super) zero_copy_error: Option<String>,
    request: Request,
}

/// Everything that a binding depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Request {
    /// Those that the NIC has without the program.
    queues: u32,
    workers: usize,
    mtu: usize,
    nic_ring: Option<u32>,
    options: XdpOptions,
    zero_copy: bool,
}

impl XdpDevice {
    /// The program is attached last, so that no failure but the driver's own resets the link.
    pub fn open(setup: &XdpSetup, program: &mut Program) -> Result<Self, XdpError> {
        let site = setup.site;
        let mut binding = Binding::new(setup, Request::new(setup, 0)?)?;
        let _attachment = program
            .attach(site.link.index, setup.native)
            .map_err(|error| XdpError::from_attach(error, program, site, setup.native))?;
        let added_queues = count_queues(site)?.saturating_sub(binding.request.queues);
        binding.add_copying(setup, added_queues)?;
        Ok(Self { binding: Some(binding), added_queues, _attachment })
    }

    /// Keeps the sockets if they are those that `setup` would get, and otherwise binds new ones.
    pub fn adapt(&mut self, setup: &XdpSetup) -> Result<(), XdpError> {
        let request = Request::new(setup, self.added_queues)?;
        self.binding.take_if(|old| old.request != request || old.sockets.len() != request.workers);
        if self.binding.is_none() {
            let mut binding = Binding::new(setup, request)?;
            binding.add_copying(setup, self.added_queues)?;
            self.binding = Some(binding);
        }
        Ok(())
    }

    /// Whether `ethtool` has changed the number of queues or the size of their rings since the
    /// sockets were bound.
    pub fn is_outgrown(&self, site: &RailInterface) -> bool {
        self.binding.as_ref().is_some_and(|Binding { request, is_zero_copy, .. }| {
            let queues = senic_host::receive_queues(&site.interface);
            queues.is_ok_and(|queues| queues.used != request.queues + self.added_queues)
                || too_few_transmit_queues(site).is_some()
                || *is_zero_copy && senic_host::receive_ring(&site.interface) > request.nic_ring
        })
    }
}

impl Request {
    fn new(setup: &XdpSetup, added_queues: u32) -> Result<Self, XdpError> {
        let XdpSetup { site, options, zero_copy, .. } = *setup;
        let queues = count_queues(site)?.saturating_sub(added_queues);
        if (queues as usize) < site.shards {
            return Err(XdpError::TooFewQueues("receive", queues));
        }
        // Worker N sends on queue N, and the kernel drops in silence what a missing queue is given.
        if let Some(transmit) = too_few_transmit_queues(site) {
            return Err(XdpError::TooFewQueues("transmit", transmit));
        }
        let nic_ring = senic_host::receive_ring(&site.interface);
        Ok(Self { queues, workers: site.shards, mtu: site.link.mtu, nic_ring, options, zero_copy })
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
    /// Binds in the best mode that the driver takes.
    fn new(setup: &XdpSetup, request: Request) -> Result<Self, XdpError> {
        let bind = |setup: &XdpSetup, is_zero_copy| {
            let sockets = (0..request.workers).map(|_| Sockets::new(request.options)).collect();
            let mut binding = Self { sockets, is_zero_copy, zero_copy_error: None, request };
            binding.add(setup, 0..request.queues, is_zero_copy).map(|()| binding)
        };
        // Before Linux 6.3 only an attempt shows whether the driver has zero-copy mode.
        let claimed = senic_host::xdp_features(setup.site.link.index).ok().map(|has| has.zero_copy);
        if !request.zero_copy || claimed == Some(false) {
            return bind(setup, false);
        }
        let zero_copy_error = match bind(setup, true) {
            done @ (Ok(_) | Err(XdpError::QueueBusy)) => return done,
            Err(XdpError::Other(..)) if claimed.is_none() => None,
            Err(XdpError::Other(..)) if request.sizes(true).is_multi_buffer => {
                Some("its driver has no zero-copy mode for jumbo frames".into())
            }
            Err(error) => Some(error.to_string()),
        };
        // The attempt's own sockets may still hold some of the queues.
        bind(&XdpSetup { waits_for_queues: true, ..*setup }, false)
            .map(|binding| Self { zero_copy_error, ..binding })
    }

    /// Binds the queues that came with the program. They go with it, perhaps before their sockets
    /// are released, so the driver must not hold those sockets' buffers.
    fn add_copying(&mut self, setup: &XdpSetup, count: u32) -> Result<(), XdpError> {
        self.add(setup, self.request.queues..self.request.queues + count, false)
    }

    /// Deals these queues out to the workers in turn.
    fn add(
        &mut self,
        setup: &XdpSetup,
        queues: Range<u32>,
        zero_copy: bool,
    ) -> Result<(), XdpError> {
        let (sizes, workers) = (self.request.sizes(zero_copy), self.request.workers);
        let deadline = Instant::now() + RELEASE_WAIT * u32::from(setup.waits_for_queues);
        for (worker, sockets) in self.sockets.iter_mut().enumerate() {
            let own =
                Vec::from_iter(queues.clone().filter(|&queue| queue as usize % workers == worker));
            let added = sockets.add(setup.site.link.index, &own, sizes, deadline);
            added.map_err(|error| XdpError::from_bind(error, sizes, setup.options))?;
        }
        Ok(())
    }
}

fn too_few_transmit_queues(site: &RailInterface) -> Option<u32> {
    let transmit = senic_host::receive_queues(&site.interface).ok()?.transmit;
    ((transmit as usize) < site.shards).then_some(transmit)
}

fn count_queues(site: &RailInterface) -> Result<u32, XdpError> {
    site.link.mac.ok_or(XdpError::NotEthernet)?;
    if site.link.is_bond {
        return Err(XdpError::Bond);
    }
    match senic_host::receive_queues(&site.interface)
        .map_err(XdpError::at("count its queues"))?
        .used
    {
        queues if queues as usize > MAX_QUEUES => Err(XdpError::TooManyQueues),
        queues => Ok(queues),
    }
}
