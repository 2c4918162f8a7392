//! Starts and stops an `xdp` rail on an [`XdpDevice`]. This code runs on the control thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use senic_ebpf::Program;
use senic_host::NapiThreads;
use senic_wire::RailId;

use super::{XdpDevice, XdpError, XdpRail, XdpSetup};
use crate::{NextHopFeed, Rail, UdpRail};

/// Receive statistics that a rail's workers write and the control thread reads.
#[derive(Default)]
pub(super) struct Counters {
    /// Packets received through the kernel UDP socket instead of AF_XDP.
    pub(super) kernel_packets: AtomicU64,
    /// Whether any frame has been received through an AF_XDP socket.
    pub(super) has_received: AtomicBool,
}

/// The control thread's handle to a running `xdp` rail.
pub struct XdpControl {
    /// Publishes the next hops' MAC addresses to the rail's workers.
    pub hops: NextHopFeed,
    counters: Arc<Counters>,
    /// The NAPI threads, if `threaded_napi` is set. They run until this handle is dropped.
    _napi_threads: Option<NapiThreads>,
    id: RailId,
    /// The interface's index.
    interface: u32,
    pub device: XdpDevice,
}

impl XdpControl {
    /// Makes the XDP program steer the rail's packets to the device's AF_XDP sockets, and returns a
    /// [`Rail`] for each worker. Each gets its AF_XDP sockets and one of the UDP sockets in
    /// `kernel`. `cores` lists the workers' cores, if they are pinned. On failure, `kernel` is left
    /// unchanged.
    pub fn start(
        mut device: XdpDevice,
        (id, cores): (RailId, &[usize]),
        XdpSetup { interface: iface, options, .. }: &XdpSetup,
        program: &mut Program,
        kernel: &mut Vec<UdpRail>,
    ) -> Result<(Self, Vec<Rail>), XdpError> {
        let sockets = device.binding.as_mut().map(|binding| std::mem::take(&mut binding.sockets));
        let sockets = sockets.unwrap_or_default();
        let threads = || {
            let threads = NapiThreads::start(&iface.interface, &iface.link)?;
            threads.pin(cores).map(|()| threads)
        };
        let _napi_threads = options.threaded_napi.then(threads).transpose();
        let _napi_threads =
            _napi_threads.map_err(|error| XdpError::Other("start NAPI threads", error))?;
        for (queue, socket) in sockets.iter().flat_map(|shard| shard.descriptors()) {
            let added = program.add_socket(id, queue as usize, socket);
            added.map_err(XdpError::at("register an AF_XDP socket"))?;
        }
        let interface = iface.link.index;
        let added = program.add_rail(id, interface, &iface.addresses, iface.ports());
        added.map_err(XdpError::at("register the rail"))?;

        let (mut hops, counters) = (NextHopFeed::default(), Arc::<Counters>::default());
        let rail = |(shard, (sockets, kernel)): (_, (_, UdpRail))| {
            // The kernel socket sends few packets, so GSO is not worth the risk of a NIC that
            // segments badly.
            kernel.segmentation.set_enabled(false);
            let (headers, counters) = (hops.subscribe(&iface.shard(shard)), counters.clone());
            Rail::Xdp(XdpRail { sockets, kernel, headers, counters }.into())
        };
        let rails = sockets.into_iter().zip(kernel.drain(..)).enumerate().map(rail).collect();
        Ok((Self { hops, counters, _napi_threads, id, interface, device }, rails))
    }

    /// Stops the rail and returns its device for reuse. `rails` holds the handles that the workers
    /// have given back, in shard order. The XDP program keeps applying the filter rules, and passes
    /// all other traffic to the kernel.
    pub fn stop(mut self, program: &mut Program, rails: Vec<Rail>) -> XdpDevice {
        program.remove_rail(self.id, self.interface);
        if let Some(binding) = &mut self.device.binding {
            let sockets = |rail| if let Rail::Xdp(rail) = rail { Some(rail.sockets) } else { None };
            binding.sockets = rails.into_iter().filter_map(sockets).collect();
        }
        self.device
    }

    pub fn is_zero_copy(&self) -> bool {
        self.device.binding.as_ref().is_some_and(|binding| binding.is_zero_copy)
    }

    /// Why a driver that has zero-copy mode refused it.
    pub fn zero_copy_error(&self) -> Option<&str> {
        self.device.binding.as_ref()?.zero_copy_error.as_deref()
    }

    /// How many of senic's packets the program has passed to the kernel's socket, which is slow.
    pub fn kernel_packets(&self) -> u64 {
        self.counters.kernel_packets.load(Relaxed)
    }

    /// Whether a worker has had a frame from an AF_XDP socket.
    pub fn has_received(&self) -> bool {
        self.counters.has_received.load(Relaxed)
    }
}
