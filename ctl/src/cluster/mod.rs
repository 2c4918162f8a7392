//! `senicctl cluster`: makes a whole cluster's files, changes its members, and finds its faults.

mod apply;
mod folder;
mod hosts;
mod init;
mod status;

use senic::Client;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make each host's configuration and key, the peer file and the cluster's keys; keeps what exists
    Init(init::Arguments),
    /// Make the folder and the running cluster match the list: add, change and remove hosts
    Apply(apply::Arguments),
    /// Ask all nodes, test each rail briefly, and print what is wrong, worst first
    Status(status::Arguments),
}

pub(crate) fn run(client: &Client, command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Init(arguments) => init::run(arguments),
        Command::Apply(arguments) => apply::run(client, arguments),
        Command::Status(arguments) => status::run(client, arguments),
    }
}
