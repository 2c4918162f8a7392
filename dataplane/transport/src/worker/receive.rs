//! A worker's receive side: it takes each packet to the path that decrypts it, and each of the
//! packet's frames to its channel's owner.

use senic_keymgr::ControlPacket;
use senic_wire::limits::MAX_PACKET;
use senic_wire::{DropReason, Frame, Frames, Header, Kind};

use super::{PathSlot, Worker};
use crate::channel::Origin;
use crate::messages::{PathToOwner, WorkerToWorker};
use crate::path::AckUrgency;
use crate::{Instant, Rings, Route};

impl<R: Rings> Worker<R> {
    /// Takes the UDP payload of a packet that came by `route`, and may overwrite it. `marked` is
    /// the ECN "congestion experienced" mark.
    #[inline]
    pub fn receive(&mut self, now: Instant, route: Route, marked: bool, packet: &mut [u8]) {
        let taken = Header::parse(packet).and_then(|header| match header.kind {
            _ if packet.len() > MAX_PACKET => Err(DropReason::Malformed),
            Kind::Data if header.index.worker() == self.dispatcher.outbox.id => {
                self.open(now, header, marked, packet)
            }
            Kind::Data => self.forward(header, marked, packet),
            kind => self.pass_to_control(kind, route, packet),
        });
        if let Err(reason) = taken {
            self.dispatcher.outbox.control.count_drop(reason);
        }
    }

    /// Takes a data packet that arrived at another worker, for one of this worker's paths.
    pub(super) fn receive_forwarded(&mut self, now: Instant, marked: bool, packet: &mut [u8]) {
        let taken = Header::parse(packet).and_then(|header| self.open(now, header, marked, packet));
        if let Err(reason) = taken {
            self.dispatcher.outbox.control.count_drop(reason);
        }
    }

    /// Passes a data packet, still sealed, to the worker that its key index names.
    fn forward(&mut self, header: Header, marked: bool, packet: &[u8]) -> Result<(), DropReason> {
        let path_worker = header.index.worker();
        if path_worker.0 >= self.dispatcher.outbox.workers.count() {
            return Err(DropReason::UnknownKey);
        }
        let taken = self.dispatcher.outbox.workers.try_send(
            path_worker,
            WorkerToWorker::Packet { marked },
            packet,
        );
        taken.then_some(()).ok_or(DropReason::QueueFull)
    }

    /// Queues a handshake or control packet for the control side.
    fn pass_to_control(
        &mut self,
        kind: Kind,
        route: Route,
        packet: &[u8],
    ) -> Result<(), DropReason> {
        let packet = ControlPacket::try_from(packet).or(Err(DropReason::Malformed))?;
        let queue = &self.dispatcher.outbox.control.packets[usize::from(kind != Kind::Control)];
        queue.push((route, packet)).or(Err(DropReason::QueueFull))?;
        // If the queue already held a packet, the control side finds this one without being woken,
        // which saves a system call.
        self.dispatcher.outbox.wakeups.control |= queue.len() <= 1;
        Ok(())
    }

    /// Decrypts a data packet and delivers its frames. A packet that fails part-way is not
    /// acknowledged, so its sender repeats all of it.
    #[inline]
    fn open(
        &mut self,
        now: Instant,
        header: Header,
        marked: bool,
        packet: &mut [u8],
    ) -> Result<(), DropReason> {
        let Some(Some(PathSlot { path, peer, association })) =
            self.paths.get_mut(header.index.slot())
        else {
            return Err(DropReason::UnknownKey);
        };
        let body = path.open(now, header, packet)?;
        self.scheduler.activate(*peer);
        let from = Origin { association: *association, protection: header.protection };
        let mut urgency = AckUrgency::None;
        for frame in Frames::new(body) {
            let (channel, message, bytes) = match frame? {
                Frame::Probe => {
                    urgency = AckUrgency::Now;
                    continue;
                }
                Frame::Ack(ack) => {
                    path.on_ack(now, &ack, &mut self.dispatcher);
                    continue;
                }
                Frame::Stream { channel, offset, bytes } => {
                    (channel, PathToOwner::Fragment(from, offset, None), bytes)
                }
                Frame::Datagram { channel, bundle, offset, bytes } => {
                    (channel, PathToOwner::Fragment(from, offset, Some(bundle)), bytes)
                }
                Frame::State { channel, state } => {
                    (channel, PathToOwner::State(from, state), &[][..])
                }
            };

            if !self.dispatcher.try_send(channel, message, bytes) {
                return Err(DropReason::QueueFull);
            }
            urgency = urgency.max(AckUrgency::Soon);
        }
        path.accept(now, header.number, urgency, marked);
        Ok(())
    }
}
