//! The folder that holds a cluster's files: the peer file, the cluster's keys, and each host's
//! configuration and key.

use std::collections::{HashMap, HashSet};
use std::fmt::Write as _;
use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::{
    Config, Peer, PendingFile, SignedList, Source, Trust, UNSTATED_PORT, peer_file_text,
};
use senic_keymgr::{AdminKey, Identity};
use senic_wire::{Name, PublicKey};

use super::hosts::{self, Host};
use crate::daemon::print_notice;
use crate::key;

pub(super) const PEER_FILE: &str = "peers.toml";
const SECRET_FILE: &str = "cluster.secret";
const ADMIN_KEY_FILE: &str = "cluster.admin-key";
const DEFAULT_TUNNEL_NET: &str = "10.78.0.0/16";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// On each line a name, an address or host name for each rail, and perhaps a public key made on
    /// that host; a line may have ranges, such as node[01-16]
    hosts: PathBuf,
    /// The folder with the cluster's files
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    out: PathBuf,
    /// The network from which tunnel addresses are assigned [default: as the folder has it, or else
    /// 10.78.0.0/16]
    #[arg(long, value_name = "CIDR")]
    tunnel_net: Option<IpNet>,
    /// The key that signs the list [default: cluster.admin-key in the folder]
    #[arg(long, value_name = "FILE")]
    admin_key: Option<PathBuf>,
}

/// How the cluster's nodes authenticate each other.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Auth {
    /// A key pair for each node
    Keys,
    /// One secret for all nodes
    Secret,
    /// A key pair for each node, and one secret for all
    Both,
}

pub(super) struct Folder {
    path: PathBuf,
    admin_key_file: PathBuf,
    tunnel_net: IpNet,
    pub(super) auth: Auth,
    /// The peer file, which has no entry if it does not exist yet.
    pub(super) list: Source,
    /// The entries of `list`.
    pub(super) peers: Vec<Peer>,
    /// The keys that have been made for hosts, and are not saved yet.
    new_keys: Vec<(Name, Identity)>,
}

impl Folder {
    /// Reads the folder and the host list, and changes nothing. A cluster that exists keeps its method of
    /// authentication, and an `auth` that contradicts it is an error.
    pub(super) fn read(arguments: &Arguments, auth: Option<Auth>) -> Result<(Self, Vec<Host>)> {
        let (hosts, path) = (hosts::read(&arguments.hosts)?, arguments.out.clone());
        let file = path.join(PEER_FILE);
        let empty_list = Source { file: file.clone(), text: "# The same on every node.\n".into() };
        let list = Source::read_if_present(&file)?.unwrap_or(empty_list);
        let peers = list.peers()?;
        let has_keys = peers.iter().any(|peer| !peer.public_keys.is_empty());
        let found = match (has_keys, path.join(SECRET_FILE).exists()) {
            _ if peers.is_empty() => None,
            (true, true) => Some(Auth::Both),
            (true, false) => Some(Auth::Keys),
            (false, true) => Some(Auth::Secret),
            (false, false) => bail!(
                "{PEER_FILE} has no public keys, so put the cluster's {SECRET_FILE} beside it"
            ),
        };
        let auth = auth.or(found).unwrap_or(Auth::Keys);
        ensure!(
            found.is_none_or(|found| found == auth),
            "the cluster in that folder has another --auth"
        );
        ensure!(
            auth != Auth::Secret || hosts.iter().all(|host| host.public_keys.is_empty()),
            "the list has public keys, which only --auth keys or both can use"
        );
        let configured_net = |peer: &Peer| {
            let config = Config::load(&path.join(format!("{}.toml", peer.name))).ok()?;
            config.tunnel?.addresses.first().copied()
        };
        let net = arguments.tunnel_net.or_else(|| peers.iter().take(8).find_map(configured_net));
        let tunnel_net = net.unwrap_or(DEFAULT_TUNNEL_NET.parse()?).trunc();
        let admin_key_file = arguments.admin_key.clone().unwrap_or(path.join(ADMIN_KEY_FILE));
        let new_keys = Vec::new();
        Ok((Self { path, admin_key_file, tunnel_net, auth, list, peers, new_keys }, hosts))
    }

    /// Makes each host's entry, from its line and from its entry in `existing` if it has one. A new host
    /// gets a tunnel address that no existing one has.
    pub(super) fn entries<'a>(
        &mut self,
        hosts: impl IntoIterator<Item = &'a Host>,
        existing: &[Peer],
    ) -> Result<Vec<Peer>> {
        let (net, by_name) = (self.tunnel_net, by_name(existing));
        let prefixes = existing.iter().flat_map(|peer| &peer.tunnel_ips);
        let taken: HashSet<_> = prefixes.map(|prefix| prefix.net().addr()).collect();
        ensure!(
            taken.is_empty() || taken.iter().any(|ip| net.contains(ip)),
            "the tunnel addresses in {PEER_FILE} are not in {net}; give the cluster's --tunnel-net"
        );
        let mut free = net.hosts().filter(|ip| *ip != net.addr() && !taken.contains(ip));
        let entry = |host @ &Host { name, ref addresses, .. }: &Host| {
            if let Some(ip) = addresses.iter().find(|&ip| net.contains(ip)) {
                bail!(
                    "{name}'s address {ip} is in the tunnel's {net}; choose another --tunnel-net"
                );
            }
            let old = by_name.get(&name).copied();
            let old_addresses = old.map_or(&[][..], |old| &old.addresses);
            let with_port = |&ip: &IpAddr| {
                let like =
                    old_addresses.iter().find(|old| old.ip() == ip).or(old_addresses.first());
                SocketAddr::new(ip, like.map_or(UNSTATED_PORT, SocketAddr::port))
            };
            let tunnel_ips = match old {
                Some(old) => old.tunnel_ips.clone(),
                None => {
                    let too_small = || format!("{net} is too small; choose another --tunnel-net");
                    vec![free.next().with_context(too_small)?.to_string().parse()?]
                }
            };
            let public_keys = self.public_keys(host, old.map_or(&[], |old| &old.public_keys))?;
            Ok(Peer {
                name,
                public_keys,
                addresses: addresses.iter().map(with_port).collect(),
                tunnel_ips,
            })
        };
        hosts.into_iter().map(entry).collect()
    }

    /// A host's public keys: those on its line, or else those that it had, unless its key file in the
    /// folder has been replaced. A host with none of these gets a new key.
    fn public_keys(&mut self, host: &Host, old: &[PublicKey]) -> Result<Vec<PublicKey>> {
        if self.auth == Auth::Secret {
            return Ok(Vec::new());
        }
        let file = self.path.join(format!("{}.key", host.name));
        Ok(match (&host.public_keys[..], file.exists().then(|| key::public(&file)).transpose()?) {
            (listed @ [_, ..], Some(on_disk)) if !listed.contains(&on_disk) => {
                bail!("{} is not the key that the list gives for {}", file.display(), host.name)
            }
            (listed @ [_, ..], _) => listed.into(),
            ([], Some(on_disk)) if !old.contains(&on_disk) => vec![on_disk],
            ([], _) if !old.is_empty() => old.into(),
            ([], _) => {
                let identity = Identity::generate(&mut UnwrapErr(SysRng));
                let key = identity.public_key();
                self.new_keys.push((host.name, identity));
                vec![key]
            }
        })
    }

    /// Saves the hosts' new keys, and makes the cluster's secret, its id and its administrator's key if
    /// the folder lacks them.
    pub(super) fn save_keys(&mut self) -> Result<Trust> {
        fs::create_dir_all(&self.path)
            .with_context(|| format!("cannot make {}", self.path.display()))?;
        if self.auth != Auth::Keys && !self.path.join(SECRET_FILE).exists() {
            key::generate_secret(&self.path.join(SECRET_FILE))?;
        }
        for (name, identity) in self.new_keys.drain(..) {
            key::create(&self.path.join(format!("{name}.key")), 0o600, &identity.to_text())?;
        }
        if let Some(trust) = self.trust()? {
            return Ok(trust);
        }
        let admin_key = match self.admin_key()? {
            Some(key) => key.public_key(),
            None => key::generate_admin(&self.admin_key_file)?,
        };
        let cluster = format!("{:016x}", rand::random::<u64>()).parse()?;
        let trust = Trust { cluster, admin_keys: vec![admin_key] };
        key::create(&self.path.join(Trust::FILE_NAME), 0o644, &trust.to_text()).map(|()| trust)
    }

    pub(super) fn trust(&self) -> Result<Option<Trust>> {
        Ok(Trust::read(&self.path.join(Trust::FILE_NAME))?)
    }

    /// Returns `None` if the key is not here.
    pub(super) fn admin_key(&self) -> Result<Option<AdminKey>> {
        let file = &self.admin_key_file;
        file.exists().then(|| key::read(file, AdminKey::from_text)).transpose()
    }

    /// Signs a list of these peers, whose serial follows `last_serial`.
    pub(super) fn sign(
        &self,
        (trust, key): (&Trust, Option<&AdminKey>),
        last_serial: u64,
        peers: &[Peer],
    ) -> Result<SignedList> {
        let file = self.admin_key_file.display();
        let key = key.with_context(|| {
            format!("there is no {file} to sign the list with; name the key with --admin-key")
        })?;
        let serial = last_serial.checked_add(1).context("the list's serial cannot rise further")?;
        let list =
            SignedList::sign(key, trust.cluster, serial, &peer_file_text(peers, UNSTATED_PORT))?;
        trust.check(&list).with_context(|| format!("{} lacks the key {file}", Trust::FILE_NAME))?;
        Ok(list)
    }

    /// Checks the text of a new peer file, and returns its entries.
    pub(super) fn check_list(&self, text: &str) -> Result<Vec<Peer>> {
        let list = Source { file: self.list.file.clone(), text: text.into() };
        Ok(list.peers().map_err(|error| senic_config::Error { line: None, ..error })?)
    }

    pub(super) fn save_list(&self, text: &str) -> Result<()> {
        self.replace(PEER_FILE, text)
    }

    fn replace(&self, name: &str, text: &str) -> Result<()> {
        let file = self.path.join(name);
        let saved = PendingFile::write(&file, text.as_bytes()).and_then(PendingFile::publish);
        saved.with_context(|| format!("cannot write {}", file.display()))
    }

    /// Brings a host's configuration into line with a change of its entry. A file that has been edited is
    /// left alone.
    pub(super) fn update_config(&self, old: &Peer, new: Option<&Peer>) -> Result<()> {
        let name = format!("{}.toml", old.name);
        let (file, wanted) = (self.path.join(&name), new.map(|new| self.config_text(new)));
        let is_edited = fs::read_to_string(&file).ok() != Some(self.config_text(old));
        match wanted {
            Some(wanted) if wanted == self.config_text(old) || !file.exists() => Ok(()),
            Some(_) if is_edited => {
                print_notice(format_args!(
                    "warning: {name} has been edited, so change its addresses by hand"
                ));
                Ok(())
            }
            Some(wanted) => self.replace(&name, &wanted),
            None if is_edited => Ok(()),
            None => {
                fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))
            }
        }
    }

    /// Writes the configuration of each of these hosts that has none, and prints which files each needs.
    pub(super) fn print_needs<'a>(&self, peers: impl IntoIterator<Item = &'a Peer>) -> Result<()> {
        let mut has_printed = false;
        for peer @ Peer { name, .. } in peers {
            let config = format!("{name}.toml");
            if !self.path.join(&config).exists() {
                key::create(&self.path.join(&config), 0o644, &self.config_text(peer))?;
            }
            let named = self.named_files(*name).map(|(_, file)| file);
            let files = [config].into_iter().chain(named).chain([Trust::FILE_NAME.into()]);
            let (present, missing): (Vec<_>, Vec<_>) =
                files.partition(|file| self.path.join(file).exists());
            let own = missing.first().map(|file| format!(", and its own key as {file}"));
            writeln!(
                io::stdout(),
                "{name} needs {}{}",
                present.join(" "),
                own.unwrap_or_default()
            )?;
            has_printed = true;
        }
        if has_printed {
            print_notice(
                "for the systemd unit, put a host's files in /etc/senic there, owned by root, and rename \
                its NAME.toml to senic.toml",
            );
        }
        Ok(())
    }

    /// The files that a host's configuration names, each with its setting.
    fn named_files(&self, name: Name) -> impl Iterator<Item = (&'static str, String)> {
        let key = (self.auth != Auth::Secret).then(|| ("key_file", format!("{name}.key")));
        let secret = (self.auth != Auth::Keys).then(|| ("secret_file", SECRET_FILE.into()));
        key.into_iter().chain(secret).chain([("peer_file", PEER_FILE.into())])
    }

    fn config_text(&self, peer @ Peer { name, tunnel_ips, .. }: &Peer) -> String {
        let mut text = format!("name = \"{name}\"\n");
        self.named_files(*name).for_each(|(key, file)| _ = writeln!(text, "{key} = \"{file}\""));
        peer.ips().for_each(|ip| _ = writeln!(text, "\n[[rail]]\naddress = \"{ip}\""));
        let mut tunnel = tunnel_ips.iter().map(|prefix| prefix.net().addr());
        if let Some(ip) = tunnel.find(|ip| self.tunnel_net.contains(ip)) {
            _ = writeln!(text, "\n[tunnel]\naddress = \"{ip}/{}\"", self.tunnel_net.prefix_len());
        }
        text
    }
}

pub(super) fn by_name(peers: &[Peer]) -> HashMap<Name, &Peer> {
    peers.iter().map(|peer| (peer.name, peer)).collect()
}
