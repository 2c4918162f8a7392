//! Fills in the defaults, and refuses values that are out of range or clash with each other.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use senic_wire::limits::{MAX_PEERS, MAX_RAILS, MAX_WORKERS};
use senic_wire::{Name, RailId, Window};
use toml::Spanned;

use crate::schema::{self, Address, Text};
use crate::{Config, Group, Peer, Rail, Refusal};

const PORT: u16 = 7364;
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// As in WireGuard: a stolen session key opens two minutes of traffic.
const REKEY_INTERVAL: Duration = Duration::from_secs(120);

/// Covers the answer to a request in a rack, and costs an idle node nothing that shows.
const SPIN: Duration = Duration::from_micros(200);

/// 2,047 channels with the default window.
const MEMORY: u64 = 8 << 30;

const MAX_GROUPS: usize = 64;
const MAX_WEIGHT: u16 = 1000;

const SHORTEST_TIME: Duration = Duration::from_millis(100);
const LONGEST_TIME: Duration = Duration::from_secs(24 * 3600);

pub(crate) fn validate(file: schema::File, folder: &Path) -> Result<Config, Refusal> {
    if let Some(cores) = &file.cores
        && !(1..=MAX_WORKERS).contains(&cores.get_ref().len())
    {
        return refuse(cores, format!("list 1 to {MAX_WORKERS} cores, or leave `cores` out"));
    }
    let port = match &file.port {
        Some(port) if *port.get_ref() == 0 => return refuse(port, "a port is 1 to 65535".into()),
        port => port.as_ref().map_or(PORT, |port| *port.get_ref()),
    };
    let rails = rails(&file.rail)?;
    Ok(Config {
        name: file.name.0,
        key_file: folder.join(file.key_file),
        socket: file.socket.map(|socket| folder.join(socket)),
        cores: file.cores.map(Spanned::into_inner),
        port,
        peer_timeout: time(file.peer_timeout, PEER_TIMEOUT)?,
        rekey_interval: time(file.rekey_interval, REKEY_INTERVAL)?,
        spin: file.spin.map_or(SPIN, |spin| spin.0.0),
        window: file.window.map_or(Window::DEFAULT, |window| window.0),
        memory_per_user: file.limits.memory_per_user.map_or(MEMORY, |bytes| bytes.0.0),
        memory_per_peer: file.limits.memory_per_peer.map_or(MEMORY, |bytes| bytes.0.0),
        groups: groups(&file.group, &rails)?,
        rails,
        peers: peers(&file.peer, file.name.0, port)?,
    })
}

fn refuse<T, U>(value: &Spanned<T>, cause: String) -> Result<U, Refusal> {
    Err((Some(value.span()), cause))
}

fn time(value: Option<Spanned<Text<Duration>>>, default: Duration) -> Result<Duration, Refusal> {
    match value {
        Some(time) if !(SHORTEST_TIME..=LONGEST_TIME).contains(&time.get_ref().0) => {
            refuse(&time, "this time must be between 100ms and 24h".into())
        }
        time => Ok(time.map_or(default, |time| time.get_ref().0)),
    }
}

fn rails(entries: &[schema::Rail]) -> Result<Vec<Rail>, Refusal> {
    let mut rails = Vec::<Rail>::new();
    for entry in entries {
        let interface = entry.interface.get_ref().0.0.clone();
        let rail = Rail {
            interface,
            backend: entry.backend,
            address: entry.address.as_ref().map(|ip| ip.0),
        };
        let apart =
            |other: &Rail| other.address.zip(rail.address).is_some_and(|(one, two)| one != two);
        if rails.iter().any(|other| other.interface == rail.interface && !apart(other)) {
            return refuse(&entry.interface, format!("{} is a rail already", rail.interface));
        }
        if rails.len() == MAX_RAILS {
            return refuse(&entry.interface, format!("a node is limited to {MAX_RAILS} rails"));
        }
        rails.push(rail);
    }
    if rails.is_empty() {
        return Err((None, "there is no rail; add a [[rail]] with an `interface`".into()));
    }
    Ok(rails)
}

fn groups(entries: &[schema::Group], rails: &[Rail]) -> Result<Vec<Group>, Refusal> {
    let mut groups = Vec::<Group>::new();
    for entry in entries {
        let (name, listed) = (entry.name.get_ref().0, entry.rails.get_ref());
        if groups.iter().any(|group| group.name == name) {
            return refuse(&entry.name, format!("there is a group named {name} already"));
        }
        if groups.len() == MAX_GROUPS {
            return refuse(&entry.name, format!("a node is limited to {MAX_GROUPS} groups"));
        }
        if listed.is_empty() {
            return refuse(&entry.rails, "a group needs a rail".into());
        }
        let weights = match &entry.weights {
            Some(given)
                if given.get_ref().len() != listed.len()
                    || !given.get_ref().iter().all(|weight| (1..=MAX_WEIGHT).contains(weight)) =>
            {
                return refuse(given, format!("give each rail one weight, from 1 to {MAX_WEIGHT}"));
            }
            given => given.as_ref().map(Spanned::get_ref),
        };
        let mut group = Group { name, rails: Vec::new(), weights: weights.map(|_| Vec::new()) };
        for (place, written) in listed.iter().enumerate() {
            let (interface, before) = (&written.get_ref().0.0, group.rails.len());
            let named =
                (0..rails.len()).filter(|&rail| rails[rail].interface == *interface).map(RailId);
            if named.clone().any(|rail| group.rails.contains(&rail)) {
                return refuse(written, format!("{interface} is in this group already"));
            }
            group.rails.extend(named);
            if group.rails.len() == before {
                return refuse(written, format!("no [[rail]] has the interface {interface}"));
            }
            if let Some((all, given)) = group.weights.as_mut().zip(weights) {
                all.resize(group.rails.len(), given[place]);
            }
        }
        groups.push(group);
    }
    Ok(groups)
}

fn peers(entries: &[schema::Peer], own_name: Name, port: u16) -> Result<Vec<Peer>, Refusal> {
    let (mut names, mut keys, mut taken) = (HashMap::new(), HashMap::new(), HashMap::new());
    let mut peers = Vec::new();
    for entry in entries {
        let (name, public_key) = (entry.name.get_ref().0, entry.public_key.get_ref().0);
        if names.insert(name, ()).is_some() {
            return refuse(&entry.name, format!("there is a peer named {name} already"));
        }
        if name == own_name {
            continue;
        }
        if peers.len() == MAX_PEERS {
            return refuse(&entry.name, format!("a node is limited to {MAX_PEERS} peers"));
        }
        claim(&mut keys, public_key, name, &entry.public_key, "key")?;
        if !(1..=MAX_RAILS).contains(&entry.addresses.get_ref().len()) {
            return refuse(&entry.addresses, format!("a peer has 1 to {MAX_RAILS} addresses"));
        }
        let mut addresses = Vec::new();
        for written in entry.addresses.get_ref() {
            let Address(ip, own_port) = written.get_ref().0;
            let address = SocketAddr::new(ip, own_port.unwrap_or(port));
            claim(&mut taken, address, name, written, "address")?;
            addresses.push(address);
        }
        peers.push(Peer { name, public_key, addresses });
    }
    Ok(peers)
}

fn claim<K: Eq + Hash, T>(
    owners: &mut HashMap<K, Name>,
    key: K,
    name: Name,
    written: &Spanned<T>,
    what: &str,
) -> Result<(), Refusal> {
    match owners.insert(key, name) {
        Some(owner) => refuse(written, format!("peer {owner} has this {what} already")),
        None => Ok(()),
    }
}
