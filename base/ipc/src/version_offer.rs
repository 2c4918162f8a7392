//! The versions that a client offers with each request on the control socket.
//!
//! A request must mean the same in all of the offered versions. The daemon serves a client with
//! which it shares a version of each format.

use senic_wire::{RELEASE, Versions};
use serde::{Deserialize, Serialize};

use crate::control::{Failure, FailureKind};

/// The versions that one program supports.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VersionOffer {
    /// The program's senic release, for error messages.
    release: String,
    /// The supported versions of the control protocol.
    control: Versions,
    /// The supported versions of the layout of a channel's shared memory.
    layout: Versions,
}

impl VersionOffer {
    /// The offer of this build.
    pub(crate) fn own() -> Self {
        Self { release: RELEASE.into(), control: Versions::FIRST, layout: crate::region::LAYOUTS }
    }

    /// Checks, in the daemon, that a client's offer shares a version of each format with this
    /// build.
    pub(crate) fn check(&self) -> Result<(), Failure> {
        let own = Self::own();
        for (what, ours, theirs) in [
            ("the control protocol", own.control, self.control),
            ("the shared memory's layout", own.layout, self.layout),
        ] {
            if ours.highest_shared(theirs).is_none() {
                return Err(self.failure(format_args!(
                    "of {what} it has {ours}, and this program {theirs}; upgrade the older"
                )));
            }
        }
        Ok(())
    }

    /// The error for a client that made this offer and cannot be served. It names both releases.
    pub(crate) fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        let theirs = self.release.escape_debug().to_string();
        FailureKind::Invalid.with_message(format!(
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
        let offer = json!({"release": "9.0.0", "control": control, "layout": layout, "new": 1});
        let message: Value = json!({"request": request, "terms": offer});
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
