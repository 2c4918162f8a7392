//! `senicctl cluster`: generates the configurations, keys and peer file of a whole cluster. The
//! command only adds: no existing key, file or peer entry is changed.

mod hosts;

use std::collections::{HashMap, HashSet};
use std::fmt::Write as _;
use std::fs;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use senic_config::{Peer, PendingFile, Source};
use senic_ipc::admin::PeerEntry;
use senic_wire::PublicKey;

use self::hosts::Host;
use crate::daemon::print_notice;
use crate::key;

const PEER_FILE: &str = "peers.toml";
const SECRET_FILE: &str = "cluster.secret";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make each host's configuration and key, and the peer file; keeps what exists
    Init(Init),
}

#[derive(clap::Args)]
pub(crate) struct Init {
    /// On each line a name, an address for each rail, and perhaps a public key made on that host
    hosts: PathBuf,
    /// The folder in which the files are written
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    out: PathBuf,
    /// How nodes authenticate each other [default: as the folder has it, or else keys]
    #[arg(long, value_enum)]
    auth: Option<Auth>,
    /// The network from which tunnel addresses are assigned
    #[arg(long, value_name = "CIDR", default_value = "10.78.0.0/16")]
    tunnel_net: IpNet,
}

/// How the cluster's nodes authenticate each other.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Auth {
    /// A key pair for each node
    Keys,
    /// One secret for all nodes
    Secret,
    /// A key pair for each node, and one secret for all
    Both,
}

pub(crate) fn run(Command::Init(init): &Command) -> Result<()> {
    let (hosts, file) = (hosts::read(&init.hosts)?, init.out.join(PEER_FILE));
    let empty_list = || Source { file: file.clone(), text: "# The same on every node.\n".into() };
    let list = if file.exists() { Source::read(&file)? } else { empty_list() };
    let existing = list.peers()?;
    let auth = init.auth(&hosts, &existing)?;
    let new = init.new_hosts(&hosts, &existing)?;

    fs::create_dir_all(&init.out).with_context(|| format!("cannot make {}", init.out.display()))?;
    if auth != Auth::Keys && !init.out.join(SECRET_FILE).exists() {
        key::generate_secret(&init.out.join(SECRET_FILE))?;
    }
    let entry = |&(host, tunnel): &(&Host, IpAddr)| {
        Ok(PeerEntry {
            name: host.name.to_string(),
            public_key: (auth != Auth::Secret)
                .then(|| init.public_key(host))
                .transpose()?
                .map(|key| key.to_string()),
            addresses: host.addresses.iter().map(ToString::to_string).collect(),
            tunnel_ips: vec![IpNet::from(tunnel).to_string()],
        })
    };
    let list = list.with_entries("peer", &new.iter().map(entry).collect::<Result<Vec<_>>>()?)?;
    let peers = list.peers().map_err(|error| senic_config::Error { line: None, ..error })?;
    if !new.is_empty() {
        let saved = PendingFile::write(&file, list.text.as_bytes()).and_then(PendingFile::publish);
        saved.with_context(|| format!("cannot write {}", file.display()))?;
    }

    let listed: HashSet<_> = hosts.iter().map(|host| host.name).collect();
    peers
        .iter()
        .filter(|peer| listed.contains(&peer.name))
        .try_for_each(|peer| init.write_host_config(peer, auth))
}

impl Init {
    /// Chooses the authentication method. A cluster that already exists in the output folder keeps
    /// its method, and an `--auth` that contradicts it is an error.
    fn auth(&self, hosts: &[Host], existing: &[Peer]) -> Result<Auth> {
        let has_keys = existing.iter().any(|peer| !peer.public_keys.is_empty());
        let found = match (has_keys, self.out.join(SECRET_FILE).exists()) {
            _ if existing.is_empty() => None,
            (true, true) => Some(Auth::Both),
            (true, false) => Some(Auth::Keys),
            (false, true) => Some(Auth::Secret),
            (false, false) => bail!(
                "{PEER_FILE} has no public keys, so put the cluster's {SECRET_FILE} beside it"
            ),
        };
        let auth = self.auth.or(found).unwrap_or(Auth::Keys);
        ensure!(
            found.is_none_or(|found| found == auth),
            "the cluster in that folder has another --auth"
        );
        let has_unused_keys =
            auth == Auth::Secret && hosts.iter().any(|host| host.public_key.is_some());
        ensure!(
            !has_unused_keys,
            "the list has public keys, which only --auth keys or both can use"
        );
        Ok(auth)
    }

    /// Returns the hosts that have no entry in the peer file yet, each with a free tunnel address.
    /// Warns of existing entries that differ from the host list or are missing from it.
    fn new_hosts<'a>(
        &self,
        hosts: &'a [Host],
        existing: &[Peer],
    ) -> Result<Vec<(&'a Host, IpAddr)>> {
        let (net, mut entries) = (
            self.tunnel_net.trunc(),
            HashMap::<_, _>::from_iter(existing.iter().map(|peer| (peer.name, peer))),
        );
        let taken: HashSet<_> = existing
            .iter()
            .flat_map(|peer| &peer.tunnel_ips)
            .map(|prefix| prefix.net().addr())
            .collect();
        ensure!(
            taken.is_empty() || taken.iter().any(|ip| net.contains(ip)),
            "the tunnel addresses in {PEER_FILE} are not in {net}; give the cluster's --tunnel-net"
        );
        let mut free = net.hosts().filter(|ip| *ip != net.addr() && !taken.contains(ip));
        let mut new = Vec::new();
        for host @ Host { name, addresses, public_key } in hosts {
            if let Some(ip) = addresses.iter().find(|&ip| net.contains(ip)) {
                bail!(
                    "{name}'s address {ip} is in the tunnel's {net}; choose another --tunnel-net"
                );
            }
            match entries.remove(name) {
                None => new.push((
                    host,
                    free.next().with_context(|| {
                        format!("{net} is too small; choose another --tunnel-net")
                    })?,
                )),
                Some(entry)
                    if entry
                        .addresses
                        .iter()
                        .map(|address| address.ip())
                        .eq(addresses.iter().copied())
                        && public_key.is_none_or(|key| entry.public_keys.contains(&key)) => {}
                Some(_) => print_notice(format_args!(
                    "warning: {name} keeps its entry in {PEER_FILE}, which differs from the list"
                )),
            }
        }
        for Peer { name, .. } in existing.iter().filter(|peer| entries.contains_key(&peer.name)) {
            print_notice(format_args!(
                "warning: {name} is not in the list, and keeps its entry in {PEER_FILE}"
            ));
        }
        Ok(new)
    }

    /// Returns the host's public key, from the host list or from its key file in the output folder.
    /// Generates that key file if there is neither.
    fn public_key(&self, host: &Host) -> Result<PublicKey> {
        let file = self.out.join(format!("{}.key", host.name));
        match (host.public_key, file.exists().then(|| key::public(&file)).transpose()?) {
            (Some(listed), Some(on_disk)) if listed != on_disk => {
                bail!("{} is not the key that the list gives for {}", file.display(), host.name)
            }
            (listed, on_disk) => listed.or(on_disk).map_or_else(|| key::generate(&file), Ok),
        }
    }

    /// Writes the host's configuration if it has none, and prints which files the host needs.
    fn write_host_config(
        &self,
        Peer { name, addresses, tunnel_ips, .. }: &Peer,
        auth: Auth,
    ) -> Result<()> {
        let mut files = vec![format!("{name}.toml")];
        let mut text = format!("name = \"{name}\"\n");
        for (setting, file, unused) in [
            ("key_file", format!("{name}.key"), auth == Auth::Secret),
            ("secret_file", SECRET_FILE.into(), auth == Auth::Keys),
            ("peer_file", PEER_FILE.into(), false),
        ] {
            if !unused {
                writeln!(text, "{setting} = \"{file}\"")?;
                files.push(file);
            }
        }
        for address in addresses {
            writeln!(text, "\n[[rail]]\naddress = \"{}\"", address.ip())?;
        }
        if let Some(ip) = tunnel_ips
            .iter()
            .map(|prefix| prefix.net().addr())
            .find(|ip| self.tunnel_net.contains(ip))
        {
            writeln!(text, "\n[tunnel]\naddress = \"{ip}/{}\"", self.tunnel_net.prefix_len())?;
        }
        if !self.out.join(&files[0]).exists() {
            key::create(&self.out.join(&files[0]), 0o644, &text)?;
        }
        let (present, missing): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| self.out.join(file).exists());
        let own =
            missing.first().map(|file| format!(", and its own key as {file}")).unwrap_or_default();
        Ok(writeln!(io::stdout(), "{name} needs {}{own}", present.join(" "))?)
    }
}
