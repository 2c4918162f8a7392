//! Fills in the defaults, and refuses values that are out of range or clash with each other.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use senic_wire::limits::{MAX_KEYS_IN_ROTATION, MAX_RULES, MAX_WORKERS};
use senic_wire::{Cipher, RailId, Rule, Selector, Window};
use toml::Spanned;

use crate::source::{Invalid, invalid};
use crate::values::Text;
use crate::{Access, Config, Group, Membership, Rail, Trust, Tunnel, schema};

pub const DEFAULT_PORT: u16 = 7364;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// The default time between handshakes. As in WireGuard, a stolen session key then decrypts two
/// minutes of traffic.
const DEFAULT_REKEY_INTERVAL: Duration = Duration::from_secs(120);

/// The default limit on channel memory for each user and each peer, in bytes. This allows 2,047
/// channels with the default window.
const DEFAULT_MEMORY_LIMIT: u64 = 8 << 30;

/// The default limit on one user's channels. Each channel takes one of the daemon's fds and one of
/// its memory mappings, of which Linux allows 65,530.
const DEFAULT_CHANNELS_PER_USER: usize = 4096;

/// The tunnel's default MTU, which is also the largest allowed: it need not fit the rails' MTU. At
/// this size no datagram is fragmented, and TCP with BBR fills two shaped rails. At an MTU of
/// 9,000, BBR's pacing rate settles a quarter below their capacity.
const MAX_TUNNEL_MTU: u32 = 65_520;

const MAX_GROUPS: usize = 64;
const MAX_WEIGHT: u16 = 1000;

/// The lower bound on `peer_timeout` and `rekey_interval`.
const MIN_DURATION: Duration = Duration::from_millis(100);
/// The upper bound on `peer_timeout` and `rekey_interval`.
const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

/// Validates the main file, whose path is `path`. The result has no peers yet: the caller adds
/// them.
pub(crate) fn validate(file: schema::File, path: &Path) -> Result<Config, Invalid> {
    let resolve_path = |relative| path.parent().unwrap_or(Path::new("")).join(relative);
    match &file.secret_file {
        Some(files) if !(1..=MAX_KEYS_IN_ROTATION).contains(&files.get_ref().0.len()) => {
            return invalid(files, "name one secret, or two while one replaces the other".into());
        }
        None if file.key_file.is_none() => {
            return Err((None, "name a `key_file`, a `secret_file` or both".into()));
        }
        _ => {}
    }
    if let Some(empty) = file.ciphers.as_ref().filter(|ciphers| ciphers.get_ref().is_empty()) {
        return invalid(empty, "list a cipher, or leave `ciphers` out".into());
    }
    if let Some(cores) = &file.cores
        && !(1..=MAX_WORKERS).contains(&cores.get_ref().len())
    {
        return invalid(cores, format!("list 1 to {MAX_WORKERS} cores, or leave `cores` out"));
    }
    let port = match &file.port {
        Some(port) if *port.get_ref() == 0 => return invalid(port, "a port is 1 to 65535".into()),
        port => port.as_ref().map_or(DEFAULT_PORT, |port| *port.get_ref()),
    };
    let rails = crate::rails::validate(&file.rail, port)?;
    Ok(Config {
        name: file.name.0,
        file: path.into(),
        key_file: file.key_file.map(resolve_path),
        secret_files: file
            .secret_file
            .into_iter()
            .flat_map(|files| files.into_inner().0)
            .map(resolve_path)
            .collect(),
        peer_file: file.peer_file.map(resolve_path),
        membership: Membership {
            cluster_file: resolve_path(file.cluster_file.unwrap_or(Trust::FILE_NAME.into())),
            member_file: file
                .member_file
                .map_or(path.with_added_extension("members"), resolve_path),
            ..Membership::default()
        },
        filter_file: file.filter_file.map_or(path.with_added_extension("filter"), resolve_path),
        socket: file.socket.map(resolve_path),
        metrics: file.metrics.map(|address| address.0),
        ciphers: file.ciphers.map_or(Cipher::ALL.into(), Spanned::into_inner),
        cipher_library: file.cipher_library,
        admin_group: file.admin_group.map(|group| group.0.0),
        cores: file.cores.map(Spanned::into_inner),
        port,
        peer_timeout: time(file.peer_timeout, DEFAULT_PEER_TIMEOUT)?,
        rekey_interval: time(file.rekey_interval, DEFAULT_REKEY_INTERVAL)?,
        spin: file.spin.map(|spin| spin.0.0),
        policy: file.coscheduling.policy,
        application_spin: application_spin(file.coscheduling.spin)?,
        window: file.window.map_or(Window::DEFAULT, |window| window.0),
        dpdk_arguments: file.dpdk_arguments,
        memory_per_user: file
            .limits
            .memory_per_user
            .map_or(DEFAULT_MEMORY_LIMIT, |bytes| bytes.0.0),
        memory_per_peer: file
            .limits
            .memory_per_peer
            .map_or(DEFAULT_MEMORY_LIMIT, |bytes| bytes.0.0),
        channels_per_user: file.limits.channels_per_user.unwrap_or(DEFAULT_CHANNELS_PER_USER),
        groups: groups(&file.group, &rails)?,
        rails,
        peers: Vec::new(),
        own_entry: None,
        rules: rules(&file.filter)?,
        access: file.access.into_iter().map(access).collect(),
        endpoint_access: file
            .endpoint_access
            .iter()
            .map(endpoint_access)
            .collect::<Result<_, _>>()?,
        tunnel: file.tunnel.map(tunnel).transpose()?,
    })
}

/// Checks that a duration is within `MIN_DURATION..=MAX_DURATION`, or returns `default` if it is
/// absent.
fn time(value: Option<Spanned<Text<Duration>>>, default: Duration) -> Result<Duration, Invalid> {
    match value {
        Some(time) if !(MIN_DURATION..=MAX_DURATION).contains(&time.get_ref().0) => {
            invalid(&time, "this time must be between 100ms and 24h".into())
        }
        time => Ok(time.map_or(default, |time| time.get_ref().0)),
    }
}

fn application_spin(value: Option<Spanned<Text<Duration>>>) -> Result<Option<Duration>, Invalid> {
    match value {
        Some(time) if time.get_ref().0 > Duration::from_secs(1) => invalid(
            &time,
            "this time is 1s at most; to spin for ever, set policy = \"spin\"".into(),
        ),
        time => Ok(time.map(|time| time.get_ref().0)),
    }
}

/// Validates the `[[group]]` entries. An interface name stands for every rail on that interface,
/// and each of them gets the name's weight.
fn groups(entries: &[schema::Group], rails: &[Rail]) -> Result<Vec<Group>, Invalid> {
    let mut groups = Vec::<Group>::new();
    for entry in entries {
        let (name, listed) = (entry.name.get_ref().0, entry.rails.get_ref());
        if groups.iter().any(|group| group.name == name) {
            return invalid(&entry.name, format!("there is a group named {name} already"));
        }
        if groups.len() == MAX_GROUPS {
            return invalid(&entry.name, format!("a node is limited to {MAX_GROUPS} groups"));
        }
        if listed.is_empty() {
            return invalid(&entry.rails, "a group needs a rail".into());
        }
        let weights = match &entry.weights {
            Some(given)
                if given.get_ref().len() != listed.len()
                    || !given.get_ref().iter().all(|weight| (1..=MAX_WEIGHT).contains(weight)) =>
            {
                return invalid(
                    given,
                    format!("give each rail one weight, from 1 to {MAX_WEIGHT}"),
                );
            }
            given => given.as_ref().map(Spanned::get_ref),
        };
        let mut group = Group { name, rails: Vec::new(), weights: weights.map(|_| Vec::new()) };
        for (index, written) in listed.iter().enumerate() {
            let (interface, before) = (&written.get_ref().0.0, group.rails.len());
            let named = (0..rails.len())
                .filter(|&rail| rails[rail].interface.as_ref() == Some(interface))
                .map(RailId);
            if named.clone().any(|rail| group.rails.contains(&rail)) {
                return invalid(written, format!("{interface} is in this group already"));
            }
            group.rails.extend(named);
            if group.rails.len() == before {
                return invalid(written, format!("no [[rail]] has the interface {interface}"));
            }
            if let Some((all, given)) = group.weights.as_mut().zip(weights) {
                all.resize(group.rails.len(), given[index]);
            }
        }
        groups.push(group);
    }
    Ok(groups)
}

/// Expands the `[[filter]]` entries into one rule for each source prefix, and drops duplicates.
fn rules(entries: &[schema::Filter]) -> Result<Vec<Rule>, Invalid> {
    let (mut rules, mut actions) = (Vec::new(), HashMap::new());
    for schema::Filter { action: written, source, protocol, port } in entries {
        let (action, protocol) = (*written.get_ref(), protocol.as_ref().map(|protocol| protocol.0));
        for &source in &source.0 {
            let selector = Selector { source, protocol, port: *port }.check();
            let selector = selector.or_else(|error| invalid(written, error.to_string()))?;
            match actions.insert(selector, action) {
                Some(other) if other == action => {}
                Some(_) => {
                    return invalid(written, format!("{selector} is both allowed and denied"));
                }
                None if rules.len() == MAX_RULES => {
                    return invalid(written, format!("a node is limited to {MAX_RULES} rules"));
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

fn endpoint_access(
    schema::EndpointAccess { users }: &schema::EndpointAccess,
) -> Result<Vec<u32>, Invalid> {
    match &users.get_ref().0[..] {
        [] | [_] => {
            invalid(users, "list two users or more; a user's own endpoints may always talk".into())
        }
        listed => Ok(listed.iter().map(|user| user.0).collect()),
    }
}

fn tunnel(schema::Tunnel { address, interface, mtu }: schema::Tunnel) -> Result<Tunnel, Invalid> {
    if address.get_ref().0.is_empty() {
        return invalid(&address, "the tunnel needs an address".into());
    }
    if let Some(mtu) = mtu.as_ref().filter(|mtu| !(1280..=MAX_TUNNEL_MTU).contains(mtu.get_ref())) {
        return invalid(mtu, "the tunnel's MTU is 1280 to 65520".into());
    }
    Ok(Tunnel {
        interface: interface.map_or("senic0".into(), |name| name.0.0),
        addresses: address.into_inner().0,
        mtu: mtu.map_or(MAX_TUNNEL_MTU, Spanned::into_inner),
    })
}
