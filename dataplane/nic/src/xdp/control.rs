//! Makes a rail of an [`XdpDevice`], and takes it apart again. The control thread keeps this part.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use senic_ebpf::Program;
use senic_host::NapiThreads;
use senic_wire::RailId;

use super::{XdpDevice, XdpError, XdpRail, XdpSetup};
use crate::{NextHopFeed, Rail, UdpRail};

/// What a rail's workers tell the control thread.
#[derive(Default)]
pub(super) struct Counters {
    /// Packets that came by the kernel's socket.
    pub(super) kernel_packets: AtomicU64,
    /// A frame has come by an AF_XDP socket.
    pub(super) has_received: AtomicBool,
}

pub struct XdpControl {
    pub hops: NextHopFeed,
    counters: Arc<Counters>,
    _threads: Option<NapiThreads>,
    id: RailId,
    interface: u32,
    pub device: XdpDevice,
}

impl XdpControl {
    /// Steers the rail's packets to the device's sockets, and joins those with each worker's socket
    /// from `kernel`. `cores` are the workers', if they are pinned. A failure leaves `kernel` whole.
    pub fn start(
        mut device: XdpDevice,
        (id, cores): (RailId, &[usize]),
        XdpSetup { site, options, .. }: &XdpSetup,
        program: &mut Program,
        kernel: &mut Vec<UdpRail>,
    ) -> Result<(Self, Vec<Rail>), XdpError> {
        let sockets = device.binding.as_mut().map(|binding| std::mem::take(&mut binding.sockets));
        let sockets = sockets.unwrap_or_default();
        let threads = || {
            let threads = NapiThreads::start(&site.interface, &site.link)?;
            threads.pin(cores).map(|()| threads)
        };
        let _threads = options.threaded_napi.then(threads).transpose();
        let _threads = _threads.map_err(|error| XdpError::Other("start NAPI threads", error))?;
        for (queue, socket) in sockets.iter().flat_map(|own| own.descriptors()) {
            let added = program.add_socket(id, queue as usize, socket);
            added.map_err(XdpError::at("register an AF_XDP socket"))?;
        }
        let interface = site.link.index;
        let added = program.add_rail(id, interface, &site.addresses, site.ports());
        added.map_err(XdpError::at("register the rail"))?;

        let (mut hops, counters) = (NextHopFeed::default(), Arc::<Counters>::default());
        let rail = |(shard, (sockets, kernel)): (_, (_, UdpRail))| {
            // Its few packets are not worth the risk of a NIC's segmentation.
            kernel.segmentation.set_enabled(false);
            let (headers, counters) = (hops.subscribe(&site.shard(shard)), counters.clone());
            Rail::Xdp(XdpRail { sockets, kernel, headers, counters }.into())
        };
        let rails = sockets.into_iter().zip(kernel.drain(..)).enumerate().map(rail).collect();
        Ok((Self { hops, counters, _threads, id, interface, device }, rails))
    }

    /// Takes the parts that the workers have given back, in their order. The program goes on
    /// applying the rules, and passes all else to the kernel.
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
