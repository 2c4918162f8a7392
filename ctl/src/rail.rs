//! `senicctl rail`: adds, removes, disables and enables the running daemon's rails.

use senic::Client;
use senic_ipc::admin::{Admin, RailEntry};

use crate::daemon;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Open a rail, and save it in the configuration
    Add {
        interface: String,
        /// How the rail sends and receives packets [default: auto]
        #[arg(long, value_parser = ["auto", "xdp", "udp", "tcp"])]
        backend: Option<String>,
        /// The local address [default: the interface's first of each family]
        #[arg(long, value_name = "IP")]
        address: Option<String>,
    },
    /// Close a rail, and remove it from the configuration
    Remove(RailName),
    /// Move a rail's traffic to the others without loss, until it is enabled or senicd restarts
    Disable(RailName),
    /// Use a disabled rail again
    Enable(RailName),
}

#[derive(clap::Args)]
pub(crate) struct RailName {
    /// The rail's interface or address
    rail: String,
}

pub(crate) fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let command = match command {
        Command::Add { interface, backend, address } => {
            Admin::AddRail { entry: RailEntry { interface: Some(interface), address, backend } }
        }
        Command::Remove(RailName { rail }) => Admin::RemoveRail { rail },
        Command::Disable(RailName { rail }) => Admin::SetRail { rail, enabled: false },
        Command::Enable(RailName { rail }) => Admin::SetRail { rail, enabled: true },
    };
    daemon::administer(client, command)
}
