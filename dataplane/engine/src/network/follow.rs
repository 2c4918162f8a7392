//! Keeps the rails in step with the host, whose interfaces come, change and go.

use std::io;
use std::time::Duration;

use senic_config::Config;
use senic_ipc::status;
use senic_transport::Instant;
use tracing::warn;

use super::Network;

/// The pause before a rail that would not open is tried again: at first, and at the longest. Each
/// try may cost its NIC the link.
const RETRY: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));

/// A configured rail that is not open.
pub(super) struct Absent {
    pub(super) entry: senic_config::Rail,
    cause: String,
    /// When its interface is there but would not open: the next try, and the pause before that.
    retry: Option<(Instant, Duration)>,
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
        for entry in &config.rails {
            let retry = self
                .absent
                .iter()
                .find(|absent| absent.entry == *entry)
                .and_then(|absent| absent.retry);
            if self.id(entry, config.port).is_some() || retry.is_some_and(|(at, _)| at > now) {
                continue;
            }
            let pause = retry.map_or(RETRY.0, |(_, pause)| (2 * pause).min(RETRY.1));
            match self.locate(entry, config).map(|site| self.open(entry, site)) {
                Ok(Ok(_)) => changed = true,
                Ok(Err(cause)) => self.note_absent(entry, &cause, Some((now + pause, pause))),
                Err(cause) => self.note_absent(entry, &cause, None),
            }
        }
        changed
    }

    /// When to call that again, although the host has not changed.
    pub(crate) fn retry_at(&self) -> Instant {
        self.absent
            .iter()
            .filter_map(|absent| Some(absent.retry?.0))
            .min()
            .unwrap_or(Instant::NEVER)
    }

    fn note_absent(
        &mut self,
        entry: &senic_config::Rail,
        cause: &io::Error,
        retry: Option<(Instant, Duration)>,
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
