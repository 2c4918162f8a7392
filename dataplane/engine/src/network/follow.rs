//! Keeps the rails in step with the host, whose interfaces come, change and go.

use std::io;
use std::time::Duration;

use senic_config::Config;
use senic_ipc::status;
use senic_transport::Instant;
use tracing::warn;

use super::Network;

/// The pause before the first retry of a rail that would not open.
const FIRST_RETRY: Duration = Duration::from_millis(500);

/// The pause doubles with each failure, up to this limit.
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

/// The exponential back-off of an operation that has failed.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    /// When to try again.
    pub(super) at: Instant,
    /// The time from the last failure to `at`.
    pause: Duration,
}

impl Retry {
    /// A first attempt at `now`, for something that is expected to work within milliseconds.
    pub(super) fn soon(now: Instant) -> Self {
        Self { at: now, pause: Duration::from_millis(5) }
    }

    /// Whether a retry that began with [`soon`](Self::soon) is still expected to work.
    pub(super) fn is_early(self) -> bool {
        self.pause < 2 * FIRST_RETRY
    }

    /// Schedules the retry after a failure at `now`. `last` is the retry that has just failed, or
    /// `None` after a first attempt.
    pub(super) fn after(now: Instant, last: Option<Self>) -> Self {
        let pause = last.map_or(FIRST_RETRY, |last| (2 * last.pause).min(SLOWEST_RETRY));
        Self { at: now + pause, pause }
    }
}

/// A configured rail that is not open.
pub(super) struct AbsentRail {
    /// The rail's entry in the configuration.
    pub(super) entry: senic_config::Rail,
    /// Why the rail is not open, as users are told.
    pub(super) cause: String,
    /// When to try again, if the interface exists but would not open. With `None`, the rail is
    /// tried at the next change to the host's interfaces.
    retry: Option<Retry>,
}

impl Network {
    /// Records the rails whose interfaces are not ready as absent, so that the node starts without
    /// them. If no interface is ready, records nothing and lets the start fail, since a mistake in
    /// the configuration is likelier then.
    pub(crate) fn mark_missing_as_absent(&mut self, config: &Config) {
        let missing = config
            .rails
            .iter()
            .filter_map(|entry| Some((entry, self.find_interface(entry, config).err()?)));
        let missing = Vec::from_iter(missing);
        if missing.len() < config.rails.len() {
            missing.into_iter().for_each(|(entry, cause)| self.record_absent(entry, &cause, None));
        }
    }

    /// Closes the rails whose interface has changed or gone. Returns whether there were any.
    pub(crate) fn close_changed(&mut self, config: &Config) -> bool {
        let mut changed = false;
        for entry in &config.rails {
            let Some(id) = self.id(entry, config.port) else { continue };
            let has_changed = |interface| {
                self.rails[id.0].as_ref().is_some_and(|state| {
                    !state.matches_interface(&interface)
                        || state.has_new_subnet_conflict(&self.netlink, config)
                })
            };
            if self.find_interface(entry, config).map_or(true, has_changed) {
                self.close(id);
                changed = true;
            }
        }
        changed
    }

    /// Tries to open each configured rail that is not open, unless its retry is not yet due.
    /// Returns whether any has opened.
    pub(crate) fn open_absent(&mut self, now: Instant, config: &Config) -> bool {
        let mut changed = false;
        self.absent.retain(|absent| config.rails.contains(&absent.entry));
        self.release_unwanted_xdp(config);
        for entry in &config.rails {
            let retry = self.retry_of(entry);
            if self.id(entry, config.port).is_some() || retry.is_some_and(|retry| retry.at > now) {
                continue;
            }
            match self
                .find_interface(entry, config)
                .map(|interface| self.open(entry, interface, config))
            {
                Ok(Ok(_)) => changed = true,
                Ok(Err(cause)) => self.record_absent(entry, &cause, Some(Retry::after(now, retry))),
                Err(cause) => self.record_absent(entry, &cause, None),
            }
        }
        self.release_unwanted_tc(config);
        changed
    }

    /// The scheduled retry of a rail that is absent because it would not open.
    pub(super) fn retry_of(&self, entry: &senic_config::Rail) -> Option<Retry> {
        self.absent.iter().find(|absent| absent.entry == *entry)?.retry
    }

    /// Clears the absent rails' back-off and failed XDP modes, so that they are tried again at once
    /// and in every mode.
    pub(crate) fn retry_absent(&mut self, config: &Config) {
        for index in 0..self.absent.len() {
            self.absent[index].retry = None;
            if let Ok(interface) = self.find_interface(&self.absent[index].entry, config) {
                self.xdp.forget_failures(interface.link.index);
            }
        }
    }

    /// When to call `open_absent` again, even if the host has not changed.
    pub(crate) fn retry_at(&self) -> Instant {
        self.absent
            .iter()
            .filter_map(|absent| Some(absent.retry?.at))
            .min()
            .unwrap_or(Instant::NEVER)
    }

    /// Records that a rail is not open, and logs the cause if that is new.
    pub(super) fn record_absent(
        &mut self,
        entry: &senic_config::Rail,
        cause: &io::Error,
        retry: Option<Retry>,
    ) {
        let (before, cause) =
            (self.absent.extract_if(.., |absent| absent.entry == *entry).next(), cause.to_string());
        if before.is_none_or(|before| before.cause != cause) {
            warn!("rail {entry}: waiting for it: {cause}");
        }
        self.absent.push(AbsentRail { entry: entry.clone(), cause, retry });
    }

    /// The absent rails, for the status report.
    pub(crate) fn absent(&self) -> Vec<status::AbsentRail> {
        let report = |absent: &AbsentRail| status::AbsentRail {
            interface: absent.entry.to_string(),
            cause: absent.cause.clone(),
        };
        self.absent.iter().map(report).collect()
    }
}
