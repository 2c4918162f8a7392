//! The versions that a client offers with each request.
//!
//! A request must mean the same under all of them. The daemon answers in the highest that it shares.

use senic_wire::{RELEASE, Versions};
use serde::{Deserialize, Serialize};

use crate::control::{Failure, FailureKind};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VersionOffer {
    release: String,
    control: Versions,
    /// Of a channel's shared memory.
    layout: Versions,
}

impl VersionOffer {
    pub(crate) fn own() -> Self {
        Self { release: RELEASE.into(), control: Versions::FIRST, layout: crate::region::LAYOUTS }
    }

    /// For the daemon, of a client's.
    pub(crate) fn check(&self) -> Result<(), Failure> {
        let own = Self::own();
        for (what, ours, theirs) in [
            ("the control protocol", own.control, self.control),
            ("the shared memory's layout", own.layout, self.layout),
        ] {
            if ours.highest_shared(theirs).is_none() {
                return Err(self.refusal(format_args!(
                    "of {what} it has {ours}, and this program {theirs}; upgrade the older"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn refusal(&self, cause: impl std::fmt::Display) -> Failure {
        let theirs = self.release.escape_debug().to_string();
        FailureKind::Invalid.because(format!(
            "senicd {RELEASE} cannot serve a client of senic {theirs:.63}: {cause}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::control::{Connection, Request};

    fn serve(request: &str, control: u16, layout: u16) -> Result<Request, String> {
        let (client, daemon) = Connection::pair().unwrap();
        let terms = json!({"release": "9.0.0", "control": control, "layout": layout, "new": 1});
        let message: Value = json!({"request": request, "terms": terms});
        client.send(&message, &[]).unwrap();
        daemon.request().map_err(|error| error.to_string())
    }

    #[test]
    fn a_later_client_is_served_or_told_both_versions() {
        assert!(matches!(serve("status", 0b11, 0b111), Ok(Request::Status)));
        for (outcome, cause) in [
            (
                serve("status", 0b110, 1),
                "protocol it has version 1, and this program versions 2, 3",
            ),
            (serve("status", 1, 0b10), "layout it has version 1, and this program version 2"),
            (serve("novelty", 1, 1), "unknown variant `novelty`"),
        ] {
            let message = outcome.unwrap_err();
            let has = |text| message.contains(text);
            assert!(has(cause) && has("senic 9.0.0") && has(senic_wire::RELEASE), "{message}");
        }
    }
}
