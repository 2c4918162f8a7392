//! Fills in the defaults, and refuses values that are out of range or clash with each other.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use senic_wire::limits::{MAX_OVERLAP, MAX_RULES, MAX_WORKERS};
use senic_wire::{Cipher, RailId, Rule, Selector, Window};
use toml::Spanned;

use crate::source::{Refusal, refuse};
use crate::values::Text;
use crate::{Access, Config, Group, Rail, Tunnel, schema};

pub(crate) const PORT: u16 = 7364;
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// As in WireGuard: a stolen session key opens two minutes of traffic.
const REKEY_INTERVAL: Duration = Duration::from_secs(120);

/// Covers the answer to a request in a rack, and costs an idle node nothing that shows.
const SPIN: Duration = Duration::from_micros(200);

/// 2,047 channels with the default window.
const MEMORY: u64 = 8 << 30;

/// Each takes one of the daemon's descriptors and one of its mappings, of which it has 65,530.
const CHANNELS: usize = 4096;

/// The largest, since it need not fit the rails'. No datagram is fragmented then, and BBR, whose
/// pace settled a quarter below two shaped rails at an MTU of 9,000, fills them.
const TUNNEL_MTU: u32 = 65_520;

const MAX_GROUPS: usize = 64;
const MAX_WEIGHT: u16 = 1000;

const SHORTEST_TIME: Duration = Duration::from_millis(100);
const LONGEST_TIME: Duration = Duration::from_secs(24 * 3600);

/// Leaves the peers out.
pub(crate) fn validate(file: schema::File, path: &Path) -> Result<Config, Refusal> {
    let place = |relative| path.parent().unwrap_or(Path::new("")).join(relative);
    match &file.secret_file {
        Some(files) if !(1..=MAX_OVERLAP).contains(&files.get_ref().0.len()) => {
            return refuse(files, "name one secret, or two while one replaces the other".into());
        }
        None if file.key_file.is_none() => {
            return Err((None, "name a `key_file`, a `secret_file` or both".into()));
        }
        _ => {}
    }
    if let Some(none) = file.ciphers.as_ref().filter(|ciphers| ciphers.get_ref().is_empty()) {
        return refuse(none, "list a cipher, or leave `ciphers` out".into());
    }
    if let Some(cores) = &file.cores
        && !(1..=MAX_WORKERS).contains(&cores.get_ref().len())
    {
        return refuse(cores, format!("list 1 to {MAX_WORKERS} cores, or leave `cores` out"));
    }
    let port = match &file.port {
        Some(port) if *port.get_ref() == 0 => return refuse(port, "a port is 1 to 65535".into()),
        port => port.as_ref().map_or(PORT, |port| *port.get_ref()),
    };
    let rails = crate::rails::validate(&file.rail, port)?;
    Ok(Config {
        name: file.name.0,
        file: path.into(),
        key_file: file.key_file.map(place),
        secret_files: file
            .secret_file
            .into_iter()
            .flat_map(|files| files.into_inner().0)
            .map(place)
            .collect(),
        peer_file: file.peer_file.map(place),
        filter_file: file.filter_file.map_or(path.with_added_extension("filter"), place),
        socket: file.socket.map(place),
        metrics: file.metrics.map(|address| address.0),
        ciphers: file.ciphers.map_or(Cipher::ALL.into(), Spanned::into_inner),
        admin_group: file.admin_group.map(|group| group.0.0),
        cores: file.cores.map(Spanned::into_inner),
        port,
        peer_timeout: time(file.peer_timeout, PEER_TIMEOUT)?,
        rekey_interval: time(file.rekey_interval, REKEY_INTERVAL)?,
        spin: file.spin.map_or(SPIN, |spin| spin.0.0),
        policy: file.coscheduling.policy,
        application_spin: application_spin(file.coscheduling.spin)?,
        window: file.window.map_or(Window::DEFAULT, |window| window.0),
        dpdk_arguments: file.dpdk_arguments,
        memory_per_user: file.limits.memory_per_user.map_or(MEMORY, |bytes| bytes.0.0),
        memory_per_peer: file.limits.memory_per_peer.map_or(MEMORY, |bytes| bytes.0.0),
        channels_per_user: file.limits.channels_per_user.unwrap_or(CHANNELS),
        groups: groups(&file.group, &rails)?,
        rails,
        peers: Vec::new(),
        own_entry: None,
        rules: rules(&file.filter)?,
        access: file.access.into_iter().map(access).collect(),
        tunnel: file.tunnel.map(tunnel).transpose()?,
    })
}

fn time(value: Option<Spanned<Text<Duration>>>, default: Duration) -> Result<Duration, Refusal> {
    match value {
        Some(time) if !(SHORTEST_TIME..=LONGEST_TIME).contains(&time.get_ref().0) => {
            refuse(&time, "this time must be between 100ms and 24h".into())
        }
        time => Ok(time.map_or(default, |time| time.get_ref().0)),
    }
}

fn application_spin(value: Option<Spanned<Text<Duration>>>) -> Result<Option<Duration>, Refusal> {
    match value {
        Some(time) if time.get_ref().0 > Duration::from_secs(1) => {
            refuse(&time, "this time is 1s at most; to spin for ever, set policy = \"spin\"".into())
        }
        time => Ok(time.map(|time| time.get_ref().0)),
    }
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
            let named = (0..rails.len())
                .filter(|&rail| rails[rail].interface.as_ref() == Some(interface))
                .map(RailId);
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

fn rules(entries: &[schema::Filter]) -> Result<Vec<Rule>, Refusal> {
    let (mut rules, mut actions) = (Vec::new(), HashMap::new());
    for schema::Filter { action: written, source, protocol, port } in entries {
        let (action, protocol) = (*written.get_ref(), protocol.as_ref().map(|protocol| protocol.0));
        for &source in &source.0 {
            let selector = Selector { source, protocol, port: *port }.check();
            let selector = selector.or_else(|error| refuse(written, error.to_string()))?;
            match actions.insert(selector, action) {
                Some(other) if other == action => {}
                Some(_) => {
                    return refuse(written, format!("{selector} is both allowed and denied"));
                }
                None if rules.len() == MAX_RULES => {
                    return refuse(written, format!("a node is limited to {MAX_RULES} rules"));
                }
                None => rules.push(Rule { action, selector }),
            }
        }
    }
    Ok(rules)
}

fn access(schema::Access { ports, users, groups, peers, protection }: schema::Access) -> Access {
    Access {
        ports: ports.0,
        is_for_everyone: users.is_none() && groups.is_none(),
        users: users.into_iter().flat_map(|users| users.0).map(|user| user.0).collect(),
        groups: groups.into_iter().flat_map(|groups| groups.0).map(|group| group.0).collect(),
        peers: peers.map(|peers| peers.0),
        protection,
    }
}

fn tunnel(schema::Tunnel { address, interface, mtu }: schema::Tunnel) -> Result<Tunnel, Refusal> {
    if address.get_ref().0.is_empty() {
        return refuse(&address, "the tunnel needs an address".into());
    }
    if let Some(mtu) = mtu.as_ref().filter(|mtu| !(1280..=TUNNEL_MTU).contains(mtu.get_ref())) {
        return refuse(mtu, "the tunnel's MTU is 1280 to 65520".into());
    }
    Ok(Tunnel {
        interface: interface.map_or("senic0".into(), |name| name.0.0),
        addresses: address.into_inner().0,
        mtu: mtu.map_or(TUNNEL_MTU, Spanned::into_inner),
    })
}
