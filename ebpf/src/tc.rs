//! Attaches the tc program of `tc.h`, and tells it of senic's UDP sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::{Array, ArrayOfMaps, HashMap, IterableMap, MapData, ProgramArray};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{Link, LinkOrder, ProgramError, SchedClassifier, TcAttachType};
use memmap2::MmapOptions;

use crate::bypass::{BypassRing, COUNTS_LEN, Ring};
use crate::{Program, octets, take_map, to_io_error};

/// The priority of the filter before Linux 6.6. The lowest number runs first.
const PRIORITY: u16 = 1;

/// The value in `listeners` for a socket that has no bypass ring.
const NO_RING: u32 = u32::MAX;

/// The maps that only the tc program has.
pub(crate) struct TcMaps {
    /// The index of each socket's bypass ring, by `struct listener`.
    listeners: HashMap<MapData, [u8; 20], u32>,
    bypass_rings: ArrayOfMaps<MapData>,
    /// All bypass rings, in use or not.
    rings: Vec<Arc<Ring>>,
    /// How many of `rings` are in `bypass_rings`. Adding one waits for an RCU grace period, so that
    /// is put off until the ring is first needed.
    rings_added: usize,
    /// Keeps `senic_tc` reachable from `senic_stub`.
    _tc_program: ProgramArray<MapData>,
}

/// Keeps the tc program attached to an interface. Dropping it detaches the program.
pub struct TcAttachment {
    _link: SchedClassifierLink,
    interface: String,
    /// The filter's handle, if the program was added by netlink.
    handle: Option<TcHandle>,
}

impl TcMaps {
    /// Loads the two tc programs, and makes a bypass ring for each entry of `socket_counts`.
    pub(crate) fn load(ebpf: &mut Ebpf) -> io::Result<Self> {
        for name in ["senic_tc", "senic_stub"] {
            classifier(ebpf, name)?.load().map_err(to_io_error)?;
        }
        let mut tc_program: ProgramArray<_> = take_map(ebpf, "tc_program")?;
        let program = classifier(ebpf, "senic_tc")?.fd().map_err(to_io_error)?;
        tc_program.set(0, program, 0).map_err(to_io_error)?;
        let counts: Array<_, [u8; COUNTS_LEN]> = take_map(ebpf, "socket_counts")?;
        let (count, fd) = (counts.len() as usize, counts.map().fd().as_fd());
        let counts = Arc::new(MmapOptions::new().len(count * COUNTS_LEN).map_raw(&fd)?);
        let ring = |index| Ring::new(counts.clone(), index).map(Arc::new);
        Ok(Self {
            listeners: take_map(ebpf, "listeners")?,
            bypass_rings: take_map(ebpf, "bypass_rings")?,
            rings: (0..count).map(ring).collect::<io::Result<_>>()?,
            rings_added: 0,
            _tc_program: tc_program,
        })
    }
}

impl Program {
    /// Attaches the tc program to an interface's ingress, ahead of any others.
    ///
    /// Before Linux 6.6, a killed process leaves a filter behind that passes everything. `handle`
    /// names the filter on those kernels, and one with the same handle is replaced.
    pub fn attach_tc(&mut self, interface: &str, handle: u32) -> io::Result<TcAttachment> {
        if let Ok(_link) = self.add_link(interface) {
            return Ok(TcAttachment { _link, interface: interface.into(), handle: None });
        }
        let handle = TcHandle::from(handle);
        // This fails if there is no such filter.
        let _ = SchedClassifierLink::attached(
            interface,
            TcAttachType::Ingress,
            PRIORITY,
            handle,
            None,
        )?
        .detach();
        let _link = self.add_filter(interface, handle).map_err(to_io_error)?;
        Ok(TcAttachment { _link, interface: interface.into(), handle: Some(handle) })
    }

    /// Attaches the program again if somebody has detached it, and returns whether that was so.
    pub fn restore_tc(
        &mut self,
        TcAttachment { _link, interface, handle }: &mut TcAttachment,
    ) -> io::Result<bool> {
        let restored = match *handle {
            // The attachment's own link removes the new filter, which has the same handle.
            Some(handle) => self.add_filter(interface, handle).map(std::mem::forget),
            None => self.add_link(interface).map(|new| *_link = new),
        };
        match restored.map_err(to_io_error) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            restored => restored.map(|()| true),
        }
    }

    /// Attaches `senic_tc` by a link, unless the interface has that program. Needs Linux 6.6.
    fn add_link(&mut self, interface: &str) -> Result<SchedClassifierLink, ProgramError> {
        self.attach_classifier("senic_tc", interface, TcAttachOptions::TcxOrder(LinkOrder::first()))
    }

    /// Adds `senic_stub` as a filter by netlink, unless a filter has this handle.
    fn add_filter(
        &mut self,
        interface: &str,
        handle: TcHandle,
    ) -> Result<SchedClassifierLink, ProgramError> {
        // This fails if the interface has the qdisc already.
        let _ = tc::qdisc_add_clsact(interface);
        let options = NlOptions { priority: PRIORITY, handle, classid: None };
        self.attach_classifier("senic_stub", interface, TcAttachOptions::Netlink(options))
    }

    fn attach_classifier(
        &mut self,
        name: &str,
        interface: &str,
        options: TcAttachOptions,
    ) -> Result<SchedClassifierLink, ProgramError> {
        let program = classifier(&mut self.ebpf, name)?;
        let id = program.attach_with_options(interface, TcAttachType::Ingress, options)?;
        program.take_link(id)
    }

    /// Tells the tc program that one worker has UDP sockets on these addresses. Returns the ring for
    /// their single packets, or `None` if all rings are in use.
    pub fn add_listeners(&mut self, addresses: &[SocketAddr]) -> io::Result<Option<BypassRing>> {
        let TcMaps { listeners, bypass_rings, rings, rings_added, .. } = &mut self.tc;
        let take = |(index, ring)| Some((index, BypassRing::take(ring)?));
        let (index, ring) = rings.iter_mut().enumerate().find_map(take).unzip();
        if let Some(index) = index.filter(|index| index >= rings_added) {
            bypass_rings.set(index as u32, &rings[index].map, 0).map_err(to_io_error)?;
            *rings_added = index + 1;
        }
        for &address in addresses {
            let index = index.map_or(NO_RING, |index| index as u32);
            listeners.insert(listener(address), index, 0).map_err(to_io_error)?;
        }
        Ok(ring)
    }

    pub fn remove_listener(&mut self, address: SocketAddr) {
        let _ = self.tc.listeners.remove(&listener(address));
    }

    /// The tc program itself, for running it with `BPF_PROG_TEST_RUN`.
    pub fn classifier(&mut self) -> io::Result<&SchedClassifier> {
        classifier(&mut self.ebpf, "senic_tc").map(|program| &*program)
    }
}

fn classifier<'a>(ebpf: &'a mut Ebpf, name: &str) -> io::Result<&'a mut SchedClassifier> {
    ebpf.program_mut(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(to_io_error)
}

/// The bytes of a `struct listener`.
fn listener(address: SocketAddr) -> [u8; 20] {
    let mut bytes = [0; 20];
    bytes[..16].copy_from_slice(&octets(address.ip()));
    bytes[16..].copy_from_slice(&u32::from(address.port()).to_ne_bytes());
    bytes
}
