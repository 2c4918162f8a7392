//! A worker's part in what the control side decides.

use senic_wire::WorkerId;

use super::{LanePath, Worker};
use crate::link::{Command, Event};
use crate::mail::Note;
use crate::path::{Outbox, Path};
use crate::{Instant, Nic, Rings};

/// Commands obeyed in one poll, so that a storm of them cannot keep a worker from its rails.
const COMMANDS_PER_POLL: usize = 64;

impl<R: Rings> Worker<R> {
    /// Carries out the control side's commands, as each poll does. Returns whether there were any.
    #[inline]
    pub fn obey(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        if self.office.link.commands.is_empty() {
            return false;
        }
        for _ in 0..COMMANDS_PER_POLL {
            let Some(command) = self.office.link.commands.pop() else { break };
            self.obey_one(now, command, nic);
        }
        true
    }

    fn obey_one(&mut self, now: Instant, command: Command<R>, nic: &mut impl Nic) {
        match command {
            Command::Send(route, packet) => nic.send(route, packet.len(), |buffer| {
                buffer.copy_from_slice(&packet);
                Some(packet.len())
            }),
            Command::AddPath(slot, path) => {
                if slot >= self.paths.len() {
                    self.paths.resize_with(slot + 1, || None);
                }
                let lane = self.lanes.of(path.association.id);
                self.lanes.lanes[lane].paths.push(slot);
                self.paths[slot] = Some(LanePath { association: path.association.id, path, lane });
            }
            Command::AdoptKeys(slot, keys, expiry) => {
                self.change(slot, |path| path.adopt_keys(now, keys, expiry))
            }
            Command::OfferKeys(slot, keys, expiry) => {
                self.change(slot, |path| path.offer_keys(keys, expiry))
            }
            Command::Ping(slot) => self.change(slot, |path| path.ping(now)),
            Command::Load(slot, load) => self.change(slot, |path| path.load(load)),
            Command::DrainPath(slot) => {
                if let Some(Some(LanePath { path, lane, .. })) = self.paths.get_mut(slot) {
                    path.drain(&mut self.office);
                    self.lanes.activate(*lane);
                }
            }
            Command::RemovePath(slot) => {
                if let Some(LanePath { mut path, lane, .. }) = self.remove_path(slot) {
                    self.lanes.lanes[lane].paths.retain(|&other| other != slot);
                    path.retire(&mut self.office);
                }
            }
            Command::Keepalive(interval) => {
                (0..self.paths.len())
                    .for_each(|slot| self.change(slot, |path| path.set_keepalive(interval)));
            }
            Command::Install(home) => {
                let id = home.channel.id;
                self.office.homes.install(home);
                self.office.event(Event::Installed(id));
            }
            Command::Connected(channel) => _ = self.rouse(channel),
            Command::Discard(channel) => self.office.discard(channel, &mut self.lanes),
            Command::End(association, fault) => {
                for slot in self.lanes.remove(association).into_iter().flat_map(|lane| lane.paths) {
                    self.remove_path(slot);
                }
                for worker in (0..self.office.mail.workers()).map(WorkerId) {
                    self.office.mail.post(worker, Note::Ended(association, fault));
                }
                self.office.on_ended(association, fault, &mut self.lanes);
            }
        }
    }

    fn change(&mut self, slot: usize, change: impl FnOnce(&mut Path)) {
        if let Some(Some(LanePath { path, lane, .. })) = self.paths.get_mut(slot) {
            change(path);
            self.lanes.activate(*lane);
        }
    }

    fn remove_path(&mut self, slot: usize) -> Option<LanePath> {
        self.timers.set(slot, Instant::NEVER);
        self.paths.get_mut(slot)?.take()
    }
}
