//! Everything that a worker has for other threads.

use std::sync::Arc;

use senic_wire::WorkerId;

use crate::link::ControlLink;
use crate::messages::WorkerToControl;
use crate::worker_queues::WorkerQueues;
use crate::{Rings, Wakeups};

/// Messages for the control side that fit before the list has to grow.
const FOR_CONTROL: usize = 64;

pub(super) struct Outbox<R: Rings> {
    /// The worker whose outbox this is.
    pub(super) id: WorkerId,
    pub(super) workers: WorkerQueues<R>,
    pub(super) control: Arc<ControlLink>,
    pub(super) for_control: Vec<WorkerToControl<R>>,
    pub(super) wakeups: Wakeups,
    /// Lent to each [`Rings::publish`].
    pub(super) follow_up: R::FollowUp,
}

impl<R: Rings> Outbox<R> {
    pub(super) fn new(id: WorkerId, control: Arc<ControlLink>, workers: WorkerQueues<R>) -> Self {
        let (wakeups, follow_up) = Default::default();
        Self {
            id,
            workers,
            control,
            for_control: Vec::with_capacity(FOR_CONTROL),
            wakeups,
            follow_up,
        }
    }
}
