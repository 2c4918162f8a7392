//! Passes the memory of channels, endpoints and trunks from one daemon to the next.
//!
//! An application's memory passes as its memfd. The daemon's private memory has none, so the bytes that
//! are in use are copied to one.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use senic_host::Process;
use senic_ipc::hand_over::{DocumentSender, Files};
use senic_ipc::{Doorbell, Region};
use senic_wire::{ChannelId, Offset};

use super::format::{ApplicationRecord, MemoryRecord, TrunkRecord};
use crate::rings::{ClientMemory, Endpoint, MuxRings, RegionId, SharedRings, Trunk, TunnelChannel};

/// The uid and the process that a channel or an endpoint belongs to.
pub(crate) type Owner = (u32, Option<Process>);

/// The old daemon's side.
pub(crate) struct Exporter<'a, F> {
    pub(crate) sender: DocumentSender<'a>,
    owner_of: F,
    pub(crate) trunks: Vec<TrunkRecord>,
    /// The index in `trunks` of each trunk, which the transport and the multiplexer both hold.
    trunk_indexes: HashMap<*const Trunk, usize>,
}

impl<'a, F: Fn(RegionId) -> Option<Owner>> Exporter<'a, F> {
    pub(crate) fn new(sender: DocumentSender<'a>, owner_of: F) -> Self {
        Self { sender, owner_of, trunks: Vec::new(), trunk_indexes: HashMap::new() }
    }

    /// `received_end` is the end of the last bytes in the receive ring.
    pub(crate) fn channel(
        &mut self,
        id: ChannelId,
        rings: &SharedRings,
        received_end: Offset,
    ) -> io::Result<MemoryRecord> {
        Ok(match rings {
            SharedRings::Client { memory, doorbell, gone } => MemoryRecord::Channel(
                self.application(id.into(), memory, doorbell, gone.load(Relaxed))?,
            ),
            SharedRings::Tunnel(channel) => MemoryRecord::Tunnel {
                peer: channel.peer,
                memory: self.sender.attach(channel.region.export(received_end)?)?,
                is_closed: channel.is_outgoing || channel.gone.load(Relaxed),
            },
            SharedRings::Trunk(trunk) => MemoryRecord::Trunk(self.trunk(trunk, received_end)?),
        })
    }

    /// Call it after the last call of [`channel`](Self::channel).
    pub(crate) fn mux_rings(&mut self, rings: &MuxRings) -> io::Result<MemoryRecord> {
        let Endpoint { number, memory, doorbell, process, gone } = match rings {
            MuxRings::Endpoint(endpoint) => &**endpoint,
            MuxRings::Trunk(trunk) => return self.trunk(trunk, Offset(0)).map(MemoryRecord::Trunk),
        };
        let id = RegionId::Endpoint(*number);
        Ok(MemoryRecord::Endpoint {
            number: *number,
            application: self.application(id, memory, doorbell, gone.load(Relaxed))?,
            pidfd: process.as_ref().map(|pidfd| self.sender.attach(pidfd)).transpose()?,
        })
    }

    /// Returns the trunk's index in `trunks`.
    pub(crate) fn trunk(&mut self, trunk: &Arc<Trunk>, received_end: Offset) -> io::Result<usize> {
        let index = *self.trunk_indexes.entry(Arc::as_ptr(trunk)).or_insert(self.trunks.len());
        if index == self.trunks.len() {
            self.trunks.push(TrunkRecord {
                node: trunk.node,
                memory: self.sender.attach(trunk.region.export(received_end)?)?,
                id: trunk.id.get().copied(),
                refusal: trunk.refusal.get().copied(),
                is_closed: trunk.gone.load(Relaxed),
            });
        }
        Ok(index)
    }

    pub(crate) fn application(
        &mut self,
        id: RegionId,
        memory: &ClientMemory,
        doorbell: &Doorbell,
        is_gone: bool,
    ) -> io::Result<ApplicationRecord> {
        let (memfd, (uid, process)) =
            memory.memfd.as_ref().zip((self.owner_of)(id)).ok_or(io::ErrorKind::NotFound)?;
        let [memory, doorbell] = self.sender.attach_pair(memfd, doorbell)?;
        Ok(ApplicationRecord { memory, doorbell, uid, process, is_gone })
    }
}

/// The new daemon's side.
pub(crate) struct Importer {
    pub(crate) files: Files,
    trunks: Vec<Arc<Trunk>>,
    /// Without a tunnel, the tunnel's channels are closed.
    has_tunnel: bool,
}

impl Importer {
    pub(crate) fn new(
        mut files: Files,
        trunks: Vec<TrunkRecord>,
        has_tunnel: bool,
    ) -> io::Result<Self> {
        let trunk = |TrunkRecord { node, memory, id, refusal, is_closed }| {
            let (region, id, refusal) =
                (Region::map(&files.take(memory)?)?, once(id), once(refusal));
            Ok(Arc::new(Trunk { node, region, id, refusal, gone: is_closed.into() }))
        };
        let trunks = trunks.into_iter().map(trunk).collect::<io::Result<_>>()?;
        Ok(Self { files, trunks, has_tunnel })
    }

    pub(crate) fn channel(
        &mut self,
        id: ChannelId,
        record: MemoryRecord,
    ) -> io::Result<(SharedRings, Option<Owner>)> {
        Ok(match record {
            MemoryRecord::Channel(record) => {
                let ((memory, doorbell), gone) =
                    (self.application(&record)?, record.is_gone.into());
                (SharedRings::Client { memory, doorbell, gone }, Some((record.uid, record.process)))
            }
            MemoryRecord::Tunnel { peer, memory, is_closed } => {
                let (region, id) = (Region::map(&self.files.take(memory)?)?, id.into());
                let gone = (is_closed || !self.has_tunnel).into();
                let channel = TunnelChannel { peer, is_outgoing: false, region, id, gone };
                (SharedRings::Tunnel(channel.into()), None)
            }
            MemoryRecord::Trunk(index) => (SharedRings::Trunk(self.trunk(index)?), None),
            MemoryRecord::Endpoint { .. } => return Err(io::ErrorKind::InvalidData.into()),
        })
    }

    pub(crate) fn mux_rings(
        &mut self,
        record: MemoryRecord,
    ) -> io::Result<(MuxRings, Option<Owner>)> {
        Ok(match record {
            MemoryRecord::Endpoint { number, application, pidfd } => {
                let (memory, doorbell) = self.application(&application)?;
                let process = pidfd.map(|pidfd| self.files.take(pidfd)).transpose()?;
                let gone = application.is_gone.into();
                let endpoint = Endpoint { number, memory, doorbell, process, gone };
                (MuxRings::Endpoint(endpoint.into()), Some((application.uid, application.process)))
            }
            MemoryRecord::Trunk(index) => (MuxRings::Trunk(self.trunk(index)?), None),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        })
    }

    pub(crate) fn trunk(&self, index: usize) -> io::Result<Arc<Trunk>> {
        Ok(self.trunks.get(index).ok_or(io::ErrorKind::InvalidData)?.clone())
    }

    pub(crate) fn application(
        &mut self,
        record: &ApplicationRecord,
    ) -> io::Result<(Arc<ClientMemory>, Doorbell)> {
        let (memfd, doorbell) =
            (self.files.take(record.memory)?, self.files.take(record.doorbell)?);
        Ok((ClientMemory::new(Region::map(&memfd)?, Some(memfd.into())), doorbell.into()))
    }
}

fn once<T>(value: Option<T>) -> OnceLock<T> {
    value.map(OnceLock::from).unwrap_or_default()
}
