//! Finds out whether this host's nftables rules drop senic's packets. `iptables-nft` keeps its rules
//! there too. A rule that cannot be judged counts in senic's favour.

use std::net::IpAddr;
use std::process::Command;

use ipnet::IpNet;
use serde_json::Value;

/// The kernel allows no deeper nesting of chains.
const MAX_JUMPS: usize = 16;

/// The host's rules, as `nft --json list ruleset` prints them.
pub(super) struct Firewall(Vec<Value>);

/// One of senic's packets from a peer. Both ends have the same port.
pub(super) struct Packet<'a> {
    pub(super) interface: &'a str,
    pub(super) protocol: &'static str,
    pub(super) port: u16,
    pub(super) from: IpAddr,
}

enum Verdict {
    MayAccept,
    /// The rule or the policy, in words.
    Drop(String),
}

impl Firewall {
    /// Returns `None` if `nft` is not installed, or this user may not read the rules.
    pub(super) fn read() -> Option<Self> {
        let output = Command::new("nft").args(["--json", "list", "ruleset"]).output().ok()?;
        Self::parse(&output.stdout)
    }

    fn parse(json: &[u8]) -> Option<Self> {
        let mut document: Value = serde_json::from_slice(json).ok()?;
        Some(Self(std::mem::take(document.get_mut("nftables")?.as_array_mut()?)))
    }

    /// Names the rule or the policy that is certain to drop the packet on its way in.
    pub(super) fn drops(&self, packet: &Packet) -> Option<String> {
        let family = if packet.from.is_ipv4() { "ip" } else { "ip6" };
        let chains = self.0.iter().map(|object| &object["chain"]);
        let mut hooked = chains.filter(|chain| {
            (chain["hook"] == "input" || chain["hook"] == "prerouting")
                && (chain["family"] == "inet" || chain["family"] == family)
        });
        hooked.find_map(|chain| match self.run(chain, &chain["name"], packet, MAX_JUMPS) {
            Some(Verdict::Drop(rule)) => Some(rule),
            None if chain["policy"] == "drop" => {
                Some(format!("the policy of {}", title(chain, &chain["name"])))
            }
            Some(Verdict::MayAccept) | None => None,
        })
    }

    /// Runs the chain `name` of the table that `base` is in. `None` means that the chain returns.
    fn run(&self, base: &Value, name: &Value, packet: &Packet, jumps: usize) -> Option<Verdict> {
        let Some(jumps) = jumps.checked_sub(1) else { return Some(Verdict::MayAccept) };
        let rules = self.0.iter().map(|object| &object["rule"]).filter(|rule| {
            (&rule["family"], &rule["table"], &rule["chain"])
                == (&base["family"], &base["table"], name)
        });
        'rules: for rule in rules {
            let mut is_certain = true;
            for statement in rule["expr"].as_array().into_iter().flatten() {
                let (kind, body) = statement.as_object()?.iter().next()?;
                let rejects = kind == "xt" && body["name"] == "REJECT";
                let verdict = match &**kind {
                    "counter" | "log" | "comment" => continue,
                    "match" => match matches(body, packet) {
                        Some(true) => continue,
                        Some(false) => continue 'rules,
                        None => None,
                    },
                    _ if rejects || kind == "drop" || kind == "reject" => Some(Some(
                        Verdict::Drop(format!("rule {} of {}", rule["handle"], title(base, name))),
                    )),
                    "jump" | "goto" => match self.run(base, &body["target"], packet, jumps) {
                        None if kind == "jump" => continue 'rules,
                        verdict => Some(verdict),
                    },
                    "return" => Some(None),
                    "accept" | "vmap" | "queue" => return Some(Verdict::MayAccept),
                    _ => None,
                };
                match verdict {
                    None => is_certain = false,
                    Some(verdict) if is_certain => return verdict,
                    Some(Some(Verdict::Drop(_))) => continue 'rules,
                    Some(_) => return Some(Verdict::MayAccept),
                }
            }
        }
        None
    }
}

fn title(base: &Value, chain: &Value) -> String {
    let words =
        [&base["family"], &base["table"], chain].map(|word| word.as_str().unwrap_or_default());
    format!("chain {}", senic_config::plain(words.join(" ")))
}

/// Whether the packet meets a condition; `None` if that is unknown.
fn matches(condition: &Value, Packet { interface, protocol, port, from }: &Packet) -> Option<bool> {
    let (left, family) = (&condition["left"], if from.is_ipv4() { "ip" } else { "ip6" });
    let [key, header, field, tracked] = [
        &left["meta"]["key"],
        &left["payload"]["protocol"],
        &left["payload"]["field"],
        &left["ct"]["key"],
    ]
    .map(|word| word.as_str().unwrap_or_default());
    if !["", "th", protocol, family].contains(&header) {
        return ["ip", "ip6", "tcp", "udp", "sctp", "icmp", "icmpv6"]
            .contains(&header)
            .then_some(false);
    }
    let is_equal = |value: &Value| match (key, field, tracked) {
        ("iif" | "iifname", ..) => {
            value.as_str().filter(|it| !it.contains(['*', '@'])).map(|it| it == *interface)
        }
        ("l4proto", ..) | (_, "protocol" | "nexthdr", _) => {
            value.as_str().map(|name| name == *protocol)
        }
        (_, "dport", _) => {
            let bounds = [0, 1].map(|end| value.as_u64().or(value["range"][end].as_u64()));
            Some((bounds[0]?..=bounds[1]?).contains(&(*port).into()))
        }
        (_, "saddr", _) => {
            let prefix = &value["prefix"];
            let address = value.as_str().or(prefix["addr"].as_str())?.parse::<IpAddr>().ok()?;
            let net = prefix["len"]
                .as_u64()
                .map_or(Ok(address.into()), |len| IpNet::new(address, len as u8));
            Some(net.ok()?.contains(from))
        }
        // Each node also sends first, so a packet may be either new or an answer.
        (.., "state") => (value != "new" && value != "established").then_some(false),
        _ => None,
    };
    let right = &condition["right"];
    let values = right["set"].as_array().or(right.as_array());
    let outcomes =
        Vec::from_iter(values.map_or(std::slice::from_ref(right), |all| all).iter().map(is_equal));
    let is_among = outcomes.contains(&Some(true));
    if !is_among && outcomes.contains(&None) {
        return None;
    }
    match condition["op"].as_str()? {
        "==" | "in" => Some(is_among),
        "!=" => Some(!is_among),
        _ => None,
    }
}
