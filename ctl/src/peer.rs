//! `senicctl peer`: adds, removes and lists the running daemon's peers.

use std::io::{self, Write};

use senic::Client;
use senic_ipc::admin::{Admin, PeerEntry};
use senic_ipc::control::Request;
use senic_ipc::status::{Peer, Status};

use crate::daemon::{self, Format};
use crate::status::state;
use crate::table::{self, words};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add a peer, and save it in the peer file or else the configuration; or lift its block
    Add {
        name: String,
        /// An address for each of the peer's rails: IP, or IP:PORT if its port is not this node's
        #[arg(long = "address", value_name = "IP", value_delimiter = ',')]
        addresses: Vec<String>,
        /// The peer's key, as `senicctl key generate` printed it; not needed with a cluster secret
        #[arg(long, value_name = "KEY")]
        public_key: Option<String>,
        /// The addresses that the tunnel routes to the peer
        #[arg(long = "tunnel-ip", value_name = "CIDR", value_delimiter = ',')]
        tunnel_ips: Vec<String>,
    },
    /// Disconnect a peer from this node at once, and remove its saved entry or block it
    Remove { name: String },
    /// Show the peers' entries; as JSON, the whole status
    List(Format),
}

pub(crate) fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let command = match command {
        Command::Add { name, addresses, public_key, tunnel_ips } => {
            Admin::AddPeer { entry: PeerEntry { name, public_key, addresses, tunnel_ips } }
        }
        Command::Remove { name } => Admin::RemovePeer { name },
        Command::List(format) => return daemon::print(client, &Request::Status, &format, show),
    };
    daemon::administer(client, command)
}

fn show(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let row = |peer: &Peer| {
        [
            peer.name.clone(),
            state(peer.state).into(),
            words(&peer.addresses),
            words(&peer.tunnel_ips),
            words(&peer.public_keys),
        ]
    };
    table::write(
        out,
        ["peer", "state", "addresses", "tunnel", "public key"],
        5,
        status.peers.iter().map(row),
    )
}
