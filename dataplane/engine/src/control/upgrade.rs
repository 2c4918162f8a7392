//! The old daemon's side of a hand-over. Until the new daemon says that it is taking over, any failure
//! lets this one go on.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use senic_ipc::control::{Connection, FailureKind, Reply};
use senic_ipc::hand_over::{self, DocumentSender, FORMATS, Report, ToSupervisor};
use senic_transport::Instant;
use senic_wire::{RELEASE, WorkerId};
use tracing::{info, warn};

use super::{ControlThread, SUCCESSOR_KEY};
use crate::messages::{ToControl, ToWorker};
use crate::worker::WorkerLoop;

/// How long the new daemon may take to prepare, while this one carries the traffic.
const PREPARATION_TIMEOUT: Duration = Duration::from_secs(30);

/// The longest that the workers pause for a new daemon. A third of `peer_timeout` limits that too.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// How long the new daemon may take to read the inventory, or to replace the filter.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// How soon to try the accept lock again.
const LOCK_RETRY: Duration = Duration::from_millis(1);

/// A new daemon that is preparing to take over.
pub(super) struct Upgrade {
    socket: Arc<Connection>,
    deadline: Instant,
    /// The node's revision when the upgrade began. The new daemon knows of no later change.
    revision: u64,
    stage: Stage,
}

/// What the old daemon waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Offer,
    Prepared,
    /// A thread that is accepting a client, which may be waiting for a directory service.
    AcceptLock,
}

impl ControlThread {
    /// Starts an upgrade that a client has asked for, or takes its next step. Returns the workers if the
    /// new daemon has the node, and otherwise when to call this again.
    pub(super) fn advance_upgrade(
        &mut self,
        now: Instant,
        is_stopping: bool,
    ) -> ControlFlow<Vec<WorkerLoop>, Instant> {
        if !self.clients.wants_upgrade() || self.take_over.is_some() {
            return ControlFlow::Continue(Instant::NEVER);
        }
        let step =
            if is_stopping { Err(io::Error::other("senicd is stopping")) } else { self.step(now) };
        step.unwrap_or_else(|error| {
            self.give_up(&error);
            ControlFlow::Continue(now)
        })
    }

    fn step(&mut self, now: Instant) -> io::Result<ControlFlow<Vec<WorkerLoop>, Instant>> {
        let upgrade = match &mut self.upgrade {
            Some(upgrade) => upgrade,
            None => {
                let upgrade = self.start_successor(now)?;
                self.upgrade.insert(upgrade)
            }
        };
        let (socket, deadline) = (upgrade.socket.clone(), upgrade.deadline);
        if upgrade.revision != self.node.revision {
            return Err(changed_meanwhile());
        }
        if upgrade.stage == Stage::AcceptLock {
            let accept_lock = self.node.runtime.accept_lock.clone();
            let Ok(no_more_clients) = accept_lock.try_write() else {
                let cause = "a client's user name is still being looked up";
                return (now < deadline)
                    .then_some(ControlFlow::Continue(now + LOCK_RETRY))
                    .ok_or(io::Error::other(cause));
            };
            let workers = self.hand_over(&socket)?;
            std::mem::forget(no_more_clients);
            return Ok(ControlFlow::Break(workers));
        }
        let report = match hand_over::receive(&socket, std::time::Instant::now()) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut && now < deadline => {
                return Ok(ControlFlow::Continue(deadline));
            }
            received => received?.0,
        };
        match (report, upgrade.stage) {
            (Report::Offer { release, formats }, Stage::Offer) => {
                upgrade.stage = Stage::Prepared;
                let format = FORMATS.highest_shared(formats).ok_or_else(|| {
                    io::Error::other(format!(
                        "senicd {release} reads {formats} of the hand-over, and senicd {RELEASE} writes {FORMATS}"
                    ))
                })?;
                info!("upgrade: senicd {release} is preparing");
                self.send_inventory(
                    now,
                    format,
                    DocumentSender::new(&socket, after(STEP_TIMEOUT)),
                )?;
                Ok(ControlFlow::Continue(deadline))
            }
            (Report::Prepared, Stage::Prepared) => {
                upgrade.stage = Stage::AcceptLock;
                Ok(ControlFlow::Continue(now))
            }
            (report, _) => Err(unexpected(report)),
        }
    }

    fn start_successor(&mut self, now: Instant) -> io::Result<Upgrade> {
        let supervised = self.supervised.as_ref();
        let supervised = supervised.ok_or(io::Error::other("only senicd can be upgraded"))?;
        // The new daemon reads the list from its file, which somebody may have deleted.
        let not_stored =
            |cause| io::Error::other(format!("cannot store the membership list: {cause}"));
        self.node.config.membership.store_list().map_err(not_stored)?;
        let (socket, theirs) = Connection::pair()?;
        epoll::add(&self.epoll, &socket, EventData::new_u64(SUCCESSOR_KEY), EventFlags::IN)?;
        supervised.supervisor.send(&ToSupervisor::Start, &[theirs.as_fd()])?;
        let (deadline, revision) = (now + PREPARATION_TIMEOUT, self.node.revision);
        Ok(Upgrade { socket: socket.into(), deadline, revision, stage: Stage::Offer })
    }

    /// Pauses the workers, and sends the snapshot. Returns them if the new daemon takes over, and lets them
    /// go on if it does not.
    fn hand_over(&mut self, socket: &Connection) -> io::Result<Vec<WorkerLoop>> {
        // With many rules this is slow, so it comes before the pause.
        let rules = self.node.network.filter.list(self.node.runtime.now()).rules;

        let deadline = after(MAX_PAUSE.min(self.node.config.peer_timeout / 3));
        let mut workers = self.pause_workers();
        let answer = self
            .drain_queues(&mut workers)
            .and_then(|()| {
                self.send_snapshot(&mut workers, rules, DocumentSender::new(socket, deadline))
            })
            .and_then(|()| hand_over::receive(socket, deadline).map(|(report, _)| report))
            .or_else(|error| hand_over::refuse_further(socket).ok_or(error));
        match answer {
            Ok(Report::TakingOver) => {
                // Before Linux 6.6, the tc filter passes everything once its daemon has exited.
                let _ = hand_over::receive::<Report>(socket, after(STEP_TIMEOUT));
                Ok(workers)
            }
            failure => {
                self.resume_workers(workers);
                Err(failure.map_or_else(|error| error, unexpected))
            }
        }
    }

    fn pause_workers(&self) -> Vec<WorkerLoop> {
        let ask = |worker| {
            let (sender, receiver) = mpsc::channel();
            self.node.runtime.send_to_worker(WorkerId(worker), ToWorker::Pause(sender));
            receiver
        };
        let asked = Vec::from_iter((0..self.worker_threads.len()).map(ask));
        asked.iter().flat_map(mpsc::Receiver::recv).collect()
    }

    /// Delivers the messages between this thread and the paused workers, until none is left.
    fn drain_queues(&mut self, workers: &mut [WorkerLoop]) -> io::Result<()> {
        let mut had_messages = true;
        while std::mem::take(&mut had_messages) {
            let now = self.node.runtime.now();
            while let Ok(message) = self.inbox.try_recv() {
                if matches!(message, ToControl::Reload | ToControl::Stop) {
                    self.node.runtime.send_to_control([message]);
                    return Err(changed_meanwhile());
                }
                self.on_message(now, message);
                had_messages = true;
            }
            self.run_transport(now);
            workers.iter_mut().for_each(|worker| had_messages |= worker.drain_queues());
        }
        Ok(())
    }

    /// Has the new daemon killed, and tells the client why.
    fn give_up(&mut self, error: &io::Error) {
        if let Some((_, supervised)) = self.upgrade.take().zip(self.supervised.as_ref()) {
            let _ = supervised.supervisor.send(&ToSupervisor::Abort, &[]);
        }
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut};
        let cause = match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset => {
                "the new senicd has exited or been killed; if it is too old to take over, it takes a restart".into()
            }
            TimedOut => "the new senicd does not answer".into(),
            _ => error.to_string(),
        };
        let message = format!("cannot upgrade, so senicd {RELEASE} goes on: {cause}");
        warn!("{message}");
        self.clients.answer_upgrade(&Reply::Error(FailureKind::Other.with_message(message)));
    }

    /// Closes what this daemon has, with no goodbye to any peer.
    pub(super) fn retire(mut self, workers: Vec<WorkerLoop>) {
        info!("upgrade: the new daemon has the node");
        self.node.network.leave_programs();
        // Unmapping every channel would only delay the exit, which the new daemon's rails wait for.
        workers.into_iter().for_each(WorkerLoop::close_rails);
        std::mem::forget(self.node.control);
        if let Some(supervised) = self.supervised {
            (supervised.on_handed_over)();
        }
    }
}

fn after(time: Duration) -> std::time::Instant {
    std::time::Instant::now() + time
}

fn changed_meanwhile() -> io::Error {
    io::Error::other("the configuration, a rail or a filter rule has changed meanwhile; try again")
}

fn unexpected(report: Report) -> io::Error {
    match report {
        Report::Failed { cause } => io::Error::other(cause),
        other => io::Error::other(format!("the new senicd has sent {other:?} out of turn")),
    }
}
