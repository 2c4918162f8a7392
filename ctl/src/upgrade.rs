//! `senicctl upgrade`: has the daemon hand its node over to a new one.

use anyhow::anyhow;
use senic::Client;
use senic_ipc::admin::Admin;

use crate::daemon;

/// What a daemon without the command says, in the words of its JSON parser.
const UNKNOWN_COMMAND: &str = "unknown variant `upgrade`";

pub(crate) fn run(client: &Client) -> anyhow::Result<()> {
    daemon::administer(client, Admin::Upgrade).map_err(|error| {
        if error.to_string().contains(UNKNOWN_COMMAND) {
            anyhow!(
                "the running senicd is too old to hand its node over; restart it, which ends all channels"
            )
        } else {
            error
        }
    })
}
