//! Keeps the rails in step with the host, whose interfaces come, change and go.

use std::io;
use std::time::Duration;

use senic_config::Config;
use senic_ipc::status;
use senic_transport::Instant;
use tracing::warn;

use super::Network;

/// The pause before a rail that would not open is tried again: at first, and at the longest.
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));

/// When to try something again that has failed.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub(super) at: Instant,
    pause: Duration,
}

impl Retry {
    /// For a failure at `now`, which may itself have been a retry.
    pub(super) fn after(now: Instant, last: Option<Self>) -> Self {
        let pause = last.map_or(RETRY.0, |last| (2 * last.pause).min(RETRY.1));
        Self { at: now + pause, pause }
    }
}

/// A configured rail that is not open.
pub(super) struct Absent {
    pub(super) entry: senic_config::Rail,
    cause: String,
    /// Set when its interface is there but would not open.
    retry: Option<Retry>,
}

impl Network {
    /// Lets the node start without the rails whose interfaces are not ready, unless that is all of
    /// them: a mistake is likelier then.
    pub(crate) fn excuse_missing(&mut self, config: &Config) {
        let missing = config
            .rails
            .iter()
            .filter_map(|entry| Some((entry, self.locate(entry, config).err()?)));
        let missing = Vec::from_iter(missing);
        if missing.len() < config.rails.len() {
            missing.into_iter().for_each(|(entry, cause)| self.note_absent(entry, &cause, None));
        }
    }

    /// Closes the rails whose interface has changed or gone. Returns whether there were any.
    pub(crate) fn close_changed(&mut self, config: &Config) -> bool {
        let mut changed = false;
        for entry in &config.rails {
            let Some(id) = self.id(entry, config.port) else { continue };
            let is_stale =
                |site| self.rails[id.0].as_ref().is_some_and(|state| !state.is_at(&site));
            if self.locate(entry, config).map_or(true, is_stale) {
                self.close(id);
                changed = true;
            }
        }
        changed
    }

    /// Opens the rails that can be opened now. Returns whether there were any.
    pub(crate) fn open_absent(&mut self, now: Instant, config: &Config) -> bool {
        let mut changed = false;
        self.absent.retain(|absent| config.rails.contains(&absent.entry));
        self.xdp.release_unwanted(config, &self.netlink);
        for entry in &config.rails {
            let retry = self.retry_of(entry);
            if self.id(entry, config.port).is_some() || retry.is_some_and(|retry| retry.at > now) {
                continue;
            }
            match self.locate(entry, config).map(|site| self.open(entry, site, config)) {
                Ok(Ok(_)) => changed = true,
                Ok(Err(cause)) => self.note_absent(entry, &cause, Some(Retry::after(now, retry))),
                Err(cause) => self.note_absent(entry, &cause, None),
            }
        }
        changed
    }

    /// The next try for a rail that is absent because it would not open.
    pub(super) fn retry_of(&self, entry: &senic_config::Rail) -> Option<Retry> {
        self.absent.iter().find(|absent| absent.entry == *entry)?.retry
    }

    /// Has the absent rails tried again at once, in every mode.
    pub(crate) fn retry_absent(&mut self, config: &Config) {
        for place in 0..self.absent.len() {
            self.absent[place].retry = None;
            if let Ok(site) = self.locate(&self.absent[place].entry, config) {
                self.xdp.forget_failures(site.link.index);
            }
        }
    }

    /// When to call `open_absent` again, although the host has not changed.
    pub(crate) fn retry_at(&self) -> Instant {
        self.absent
            .iter()
            .filter_map(|absent| Some(absent.retry?.at))
            .min()
            .unwrap_or(Instant::NEVER)
    }

    pub(super) fn note_absent(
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
        self.absent.push(Absent { entry: entry.clone(), cause, retry });
    }

    pub(crate) fn absent(&self) -> Vec<status::AbsentRail> {
        let report = |absent: &Absent| status::AbsentRail {
            interface: absent.entry.to_string(),
            cause: absent.cause.clone(),
        };
        self.absent.iter().map(report).collect()
    }
}
