//! Checks the node's configuration against this host: its name, key and addresses, its port, and the
//! firewall.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use senic_config::{Backend, Config, Mistake, MistakeKind, name_some, shell_word};
use senic_host::Netlink;
use senic_ipc::status::Status;

use super::Finding;
use super::Severity::{Failure, Warning};
use super::firewall::{Firewall, Packet};
use super::nic::{Nic, RailConfig};
use crate::key;

/// `running` is the status of the node's daemon, if that runs.
pub(super) fn check(config: &Config, netlink: &Netlink, running: Option<&Status>) -> Vec<Finding> {
    let own_key = config.key_file.as_deref().and_then(|file| key::public(file).ok());
    let mistakes = config.mistakes(own_key, &netlink.host_addresses().unwrap_or_default());
    let mut findings =
        Vec::from_iter(mistakes.into_iter().map(|Mistake { kind, text }| match kind {
            MistakeKind::Key | MistakeKind::Address => Failure.with_fix(text, "ip -brief address"),
            MistakeKind::NotListed => Failure.with_fix(text, "senicctl cluster apply HOSTS"),
            MistakeKind::Tunnel => Warning.with_fix(text, "senicctl peer list"),
        }));
    if findings.is_empty() {
        findings.push(Finding::pass("its name, key and addresses contradict no entry of the list"));
    }
    let Some(Status { strangers, peers, .. }) = running else { return findings };
    if !strangers.is_empty() {
        let text = format!(
            "packets have come from {}, which no peer is listed with",
            name_some(strangers)
        );
        findings.push(Warning.with_fix(text, "senicctl events"));
    }
    let refused = peers.iter().filter_map(|peer| Some((&peer.name, peer.trouble.as_ref()?)));
    let refused = refused.filter(|(_, trouble)| trouble.starts_with("its handshake is dropped"));
    let finding =
        |(name, trouble)| Warning.with_fix(format!("peer {name}: {trouble}"), "senicctl peer list");
    findings.extend(refused.take(8).map(finding));
    findings
}

/// Checks that nothing else has the rail's port.
pub(super) fn port(config: &Config, nic: &Nic, rail: &RailConfig) -> Finding {
    let port = config.port;
    if rail.running.is_some() {
        return Finding::pass(format!("the running senicd has port {port}"));
    }
    let is_taken = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let bound = match rail.backend {
            Backend::Tcp => TcpListener::bind(address).map(drop),
            _ => UdpSocket::bind(address).map(drop),
        };
        bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let addresses = nic.subnets.iter().map(|subnet| subnet.addr());
    match addresses.filter(|&ip| rail.address.is_none_or(|own| own == ip)).find(|&ip| is_taken(ip))
    {
        Some(ip) => Failure.with_fix(
            format!(
                "port {port} is in use on {ip}; stop the program that has it, or set another `port`"
            ),
            format!("ss -tulpn sport = :{port}"),
        ),
        None => Finding::pass(format!("port {port} is free")),
    }
}

/// Checks that the firewall lets in the packets of a peer on the rail's subnet, or else of any peer.
pub(super) fn firewall(
    config: &Config,
    nic: &Nic,
    rail: &RailConfig,
    firewall: &Firewall,
) -> Option<Finding> {
    let peers = || config.peers.iter().flat_map(|peer| peer.ips());
    let is_on_link = |ip: &IpAddr| nic.subnets.iter().any(|subnet| subnet.contains(ip));
    let from = peers().find(is_on_link).or(peers().next())?;
    let protocol = if rail.backend == Backend::Tcp { "tcp" } else { "udp" };
    let dropped = (config.port..=u16::MAX).take(rail.workers).find_map(|port| {
        Some((port, firewall.drops(&Packet { interface: &rail.name, protocol, port, from })?))
    });
    let Some((port, rule)) = dropped else {
        return Some(Finding::pass("no nftables rule is certain to drop senic's packets"));
    };
    let text = format!("this host's firewall drops {protocol} port {port} from {from}, by {rule}");
    let fix = format!(
        "nft --handle list ruleset   # admit iifname {} {protocol} dport {port}",
        shell_word(&rail.name)
    );
    Some(
        match rail
            .running
            .as_deref()
            .map_or(rail.backend == Backend::Xdp, |backend| backend == "xdp")
        {
            true => Warning.with_fix(format!("{text}; an xdp rail's packets bypass it"), fix),
            false => Failure.with_fix(text, fix),
        },
    )
}
