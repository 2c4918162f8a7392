//! Everything that the application has opened, and how the objects are opened, bound and closed.
//!
//! One lock guards them all. An object is known by its key in its class's table, and cannot be
//! closed while another depends on it, so the keys that objects hold of each other are always
//! valid.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;

use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::error::{Errno, Result};
use crate::progress::Waits;
use crate::regions::{RegionTable, Registration};
use crate::reporting::{Bindable, COUNTED, QueueBinding};
use crate::sleep::Sleepers;
use crate::waiting::block_until;

/// How long closing an endpoint waits for its partners to take what it has accepted. A partner that
/// stops reading must not keep the process from ending.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

static OBJECTS: LazyLock<Mutex<Objects>> = LazyLock::new(Mutex::default);

pub(crate) type Locked = MutexGuard<'static, Objects>;

#[inline]
pub(crate) fn lock() -> Locked {
    OBJECTS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub(crate) struct Objects {
    /// A fabric has no state of its own.
    pub(crate) fabrics: Slab<()>,
    /// The fabric of each event queue. No event ever occurs: there are no connections, and the
    /// calls that could report one are synchronous.
    pub(crate) event_queues: Slab<usize>,
    pub(crate) domains: Slab<Domain>,
    pub(crate) registrations: Slab<Registration>,
    pub(crate) endpoints: Slab<Endpoint>,
    pub(crate) bindable: Bindable,
    pub(crate) waits: Waits,
    pub(crate) sleepers: Sleepers,
}

pub(crate) struct Domain {
    pub(crate) fabric: usize,
    pub(crate) regions: RegionTable,
}

impl Objects {
    /// Binds an endpoint to the object of class `class` with the key `key`.
    pub(crate) fn bind(
        &mut self,
        endpoint: usize,
        class: usize,
        key: usize,
        flags: u64,
    ) -> Result<()> {
        let Endpoint { domain, bindings, is_enabled, .. } = &mut self.endpoints[endpoint];
        Errno::OPBADSTATE.unless(!*is_enabled)?;
        let progressed = match class {
            FI_CLASS_EQ => return Ok(()),
            FI_CLASS_AV => {
                Errno::DOMAIN.unless(self.bindable.vectors[key].domain == *domain)?;
                Errno::INVAL.unless(bindings.vector.is_none())?;
                bindings.vector = Some(key);
                return Ok(());
            }
            FI_CLASS_CQ => {
                let queue = &mut self.bindable.queues[key];
                Errno::DOMAIN.unless(queue.domain == *domain)?;
                let directions = flags & !FI_SELECTIVE_COMPLETION;
                Errno::BADFLAGS
                    .unless(directions != 0 && directions & !(FI_SEND | FI_RECV) == 0)?;
                let slots = [(FI_SEND, &mut bindings.tx), (FI_RECV, &mut bindings.rx)];
                let slots = Vec::from_iter(slots.into_iter().filter(|(flag, _)| flags & flag != 0));
                Errno::INVAL.unless(slots.iter().all(|(_, slot)| slot.queue.is_none()))?;
                for (_, slot) in slots {
                    *slot = QueueBinding { queue: Some(key), is_selective: directions != flags };
                }
                &mut queue.endpoints
            }
            FI_CLASS_CNTR => {
                let counter = &mut self.bindable.counters[key];
                Errno::DOMAIN.unless(counter.domain == *domain)?;
                Errno::BADFLAGS.unless(flags != 0 && flags & !COUNTED.iter().sum::<u64>() == 0)?;
                let slots = COUNTED.into_iter().zip(&mut bindings.counters);
                let slots = Vec::from_iter(slots.filter(|(flag, _)| flags & flag != 0));
                Errno::INVAL.unless(slots.iter().all(|(_, slot)| slot.is_none()))?;
                slots.into_iter().for_each(|(_, slot)| *slot = Some(key));
                &mut counter.endpoints
            }
            _ => return Err(Errno::INVAL),
        };
        if !progressed.contains(&endpoint) {
            progressed.push(endpoint);
        }
        Ok(())
    }

    pub(crate) fn enable(&mut self, endpoint: usize) -> Result<()> {
        let Endpoint { bindings, is_enabled, .. } = &mut self.endpoints[endpoint];
        Errno::NOAV.unless(bindings.vector.is_some())?;
        let mut outlets =
            [bindings.tx.queue, bindings.rx.queue].into_iter().chain(bindings.counters);
        Errno::NOCQ.unless(outlets.any(|outlet| outlet.is_some()))?;
        *is_enabled = true;
        self.waits.on_new_endpoint();
        self.on_activity();
        Ok(())
    }

    /// Whether another object depends on this one.
    fn is_in_use(&self, class: usize, key: usize) -> bool {
        let Bindable { vectors, queues, counters, .. } = &self.bindable;
        match class {
            FI_CLASS_FABRIC => {
                self.domains.iter().any(|(_, domain)| domain.fabric == key)
                    || self.event_queues.iter().any(|(_, &fabric)| fabric == key)
            }
            FI_CLASS_DOMAIN => {
                self.endpoints.iter().any(|(_, endpoint)| endpoint.domain == key)
                    || self.registrations.iter().any(|(_, region)| region.domain == key)
                    || vectors.iter().any(|(_, vector)| vector.domain == key)
                    || queues.iter().any(|(_, queue)| queue.domain == key)
                    || counters.iter().any(|(_, counter)| counter.domain == key)
            }
            FI_CLASS_AV => self.endpoints.iter().any(|(_, user)| user.bindings.vector == Some(key)),
            FI_CLASS_CQ => !queues[key].endpoints.is_empty() || queues[key].blocked_readers > 0,
            FI_CLASS_CNTR => !counters[key].endpoints.is_empty(),
            _ => false,
        }
    }

    /// Unbinds an endpoint from its queues and counters, so that it reports nothing more.
    fn unbind(&mut self, endpoint: usize) {
        let bindings = &mut self.endpoints[endpoint].bindings;
        for queue in [bindings.tx.queue.take(), bindings.rx.queue.take()].into_iter().flatten() {
            self.bindable.queues[queue].endpoints.retain(|&bound| bound != endpoint);
        }
        for counter in std::mem::take(&mut bindings.counters).into_iter().flatten() {
            self.bindable.counters[counter].endpoints.retain(|&bound| bound != endpoint);
        }
    }
}

pub(crate) fn close(class: usize, key: usize) -> Result<()> {
    let mut objects = lock();
    Errno::BUSY.unless(!objects.is_in_use(class, key))?;
    match class {
        FI_CLASS_FABRIC => {
            objects.fabrics.remove(key);
            if objects.fabrics.is_empty() {
                objects.sleepers.close();
            }
        }
        FI_CLASS_EQ => _ = objects.event_queues.remove(key),
        FI_CLASS_DOMAIN => _ = objects.domains.remove(key),
        FI_CLASS_AV => _ = objects.bindable.vectors.remove(key),
        FI_CLASS_CQ => _ = objects.bindable.queues.remove(key),
        FI_CLASS_CNTR => _ = objects.bindable.counters.remove(key),
        FI_CLASS_MR => {
            let Registration { domain, key, is_remote } = objects.registrations.remove(key);
            if is_remote {
                objects.domains[domain].regions.deregister(key);
            }
        }
        FI_CLASS_EP => close_endpoint(objects, key),
        _ => return Err(Errno::INVAL),
    }
    Ok(())
}

/// Hands the daemon what the endpoint has accepted, and then closes it in good order.
fn close_endpoint(mut objects: Locked, key: usize) {
    objects.unbind(key);
    let (mut objects, _) = block_until(objects, Some(FLUSH_TIMEOUT), |objects| {
        let endpoint = &objects.endpoints[key];
        (!endpoint.is_running() || endpoint.messaging.is_flushed()).then_some(())
    });
    let endpoint = objects.endpoints.remove(key);
    if endpoint.attachment().fork_guard.is_this_process() {
        endpoint.attachment().end_stream();
    }
    objects.on_activity();
}
