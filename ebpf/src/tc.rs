//! Attaches the tc program of `tc.h`, and tells it of senic's UDP sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::{Array, ArrayOfMaps, HashMap, IterableMap, MapData, ProgramArray};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{Link as _, ProgramError, SchedClassifier, TcAttachType};
use memmap2::MmapOptions;

use crate::bypass::{BypassRing, COUNTS_LEN, Ring};
use crate::{Link, Program, octets, take_map, to_io_error};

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
    interface: String,
    index: u32,
    hook: TcHook,
    /// Removes the filter when it is dropped. `None` for a link, and for another daemon's filter.
    filter: Option<SchedClassifierLink>,
}

/// How the tc program is attached.
pub enum TcHook {
    /// By a link, from Linux 6.6 on.
    Link(Link),
    /// As a filter with this handle, which netlink has added.
    Filter(u32),
}

impl TcAttachment {
    /// Holds a program that is attached already. For an earlier daemon's, call [`Program::take_over_tc`].
    pub fn new((interface, index): (&str, u32), hook: TcHook) -> Self {
        Self { interface: interface.into(), index, hook, filter: None }
    }

    pub fn hook(&self) -> &TcHook {
        &self.hook
    }

    /// Leaves the interface as it is, since the next daemon has put its own program there.
    pub fn leave(self) {
        std::mem::forget(self.filter);
    }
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
    pub fn attach_tc(&mut self, nic: (&str, u32), handle: u32) -> io::Result<TcAttachment> {
        let (interface, index) = nic;
        if let Ok(link) = self.add_link(index) {
            return Ok(TcAttachment::new(nic, TcHook::Link(link)));
        }
        // This fails if there is no such filter.
        let _ = existing_filter(interface, handle)?.detach();
        let filter = Some(self.add_filter(interface, handle).map_err(to_io_error)?);
        Ok(TcAttachment { filter, ..TcAttachment::new(nic, TcHook::Filter(handle)) })
    }

    /// Replaces an earlier daemon's program, with no moment in which neither runs. If that program has
    /// been detached, this one is attached anew.
    pub fn take_over_tc(&mut self, attachment: &mut TcAttachment) -> io::Result<()> {
        let TcAttachment { interface, index, hook, filter } = attachment;
        match hook {
            TcHook::Link(link) => {
                if link.replace_program(self.tc_descriptor()?).is_err() {
                    *link = self.add_link(*index)?;
                }
            }
            &mut TcHook::Filter(handle) => {
                let stub = classifier(&mut self.ebpf, "senic_stub")?;
                let replaced = stub.attach_to_link(existing_filter(interface, handle)?);
                let replaced = replaced.and_then(|id| stub.take_link(id));
                let added = replaced.or_else(|_| self.add_filter(interface, handle));
                *filter = Some(added.map_err(to_io_error)?);
            }
        }
        Ok(())
    }

    /// Attaches the program again if somebody has detached it, and returns whether that was so.
    pub fn restore_tc(&mut self, attachment: &mut TcAttachment) -> io::Result<bool> {
        let restored = match &mut attachment.hook {
            // The attachment removes the new filter, which has the same handle.
            &mut TcHook::Filter(handle) => self
                .add_filter(&attachment.interface, handle)
                .map(std::mem::forget)
                .map_err(to_io_error),
            TcHook::Link(link) => self.add_link(attachment.index).map(|new| *link = new),
        };
        match restored {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            restored => restored.map(|()| true),
        }
    }

    fn tc_descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.classifier()?.fd().map_err(to_io_error)?.as_fd())
    }

    fn add_link(&mut self, interface: u32) -> io::Result<Link> {
        Link::tc_ingress(self.tc_descriptor()?, interface)
    }

    /// Adds `senic_stub` as a filter by netlink, unless a filter has this handle.
    fn add_filter(
        &mut self,
        interface: &str,
        handle: u32,
    ) -> Result<SchedClassifierLink, ProgramError> {
        // This fails if the interface has the qdisc already.
        let _ = tc::qdisc_add_clsact(interface);
        let options = NlOptions { priority: PRIORITY, handle: handle.into(), classid: None };
        let (stub, options) =
            (classifier(&mut self.ebpf, "senic_stub")?, TcAttachOptions::Netlink(options));
        let id = stub.attach_with_options(interface, TcAttachType::Ingress, options)?;
        stub.take_link(id)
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

/// The interface's filter with this handle, which may not exist. Dropping the value removes the filter.
fn existing_filter(interface: &str, handle: u32) -> io::Result<SchedClassifierLink> {
    let handle = TcHandle::from(handle);
    SchedClassifierLink::attached(interface, TcAttachType::Ingress, PRIORITY, handle, None)
}

/// The bytes of a `struct listener`.
fn listener(address: SocketAddr) -> [u8; 20] {
    let mut bytes = [0; 20];
    bytes[..16].copy_from_slice(&octets(address.ip()));
    bytes[16..].copy_from_slice(&u32::from(address.port()).to_ne_bytes());
    bytes
}
