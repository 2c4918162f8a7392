//! Filter rules, which decide the packets that a rail accepts.
//!
//! Among the rules that match a packet, the one with the highest [`rank`](Selector::rank) decides.
//! A packet that matches no rule is allowed.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A filter rule: which packets it matches, and what is done with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub action: Action,
    #[serde(flatten)]
    pub selector: Selector,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Deny,
}

/// The packets that a rule matches. No two rules have the same selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector {
    /// The prefix that must contain the packet's source address.
    pub source: Prefix,
    /// The IP protocol; `None` matches any.
    pub protocol: Option<Protocol>,
    /// The destination port; `None` matches any.
    pub port: Option<u16>,
}

/// Why a prefix, a protocol or a selector is invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("expected an IP address or a prefix such as 192.0.2.0/24")]
    Prefix,
    #[error("expected tcp, udp, sctp, icmp, icmpv6 or a protocol's number")]
    Protocol,
    #[error("only tcp, udp and sctp have ports")]
    ProtocolHasNoPorts,
    #[error("that is an IPv6 extension header, and rules look behind those")]
    ExtensionHeader,
}

impl Selector {
    /// Rejects a selector that no packet could match.
    pub fn check(self) -> Result<Self, RuleError> {
        match self.protocol {
            Some(protocol) if self.port.is_some() && !protocol.has_ports() => {
                Err(RuleError::ProtocolHasNoPorts)
            }
            Some(Protocol(0 | 43 | 44 | 60)) => Err(RuleError::ExtensionHeader),
            _ => Ok(self),
        }
    }

    /// Which optional fields the selector has: bit 0 for a protocol, and bit 1 for a port.
    pub fn class(self) -> u8 {
        u8::from(self.protocol.is_some()) | u8::from(self.port.is_some()) << 1
    }

    /// The selector's precedence; the highest wins. A longer prefix counts most, then having a
    /// port, and then having a protocol.
    pub fn rank(self) -> u32 {
        u32::from(self.source.0.prefix_len()) << 2 | u32::from(self.class())
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.source)?;
        self.protocol.iter().try_for_each(|protocol| write!(f, " {protocol}"))?;
        self.port.iter().try_for_each(|port| write!(f, " port {port}"))
    }
}

/// An IP prefix in canonical form: without host bits, and with IPv4 never mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "IpNet")]
pub struct Prefix(IpNet);

impl Prefix {
    pub fn net(self) -> IpNet {
        self.0
    }
}

impl From<IpNet> for Prefix {
    fn from(net: IpNet) -> Self {
        let (net, len) = (net.trunc(), net.prefix_len());
        Self(match net.addr().to_canonical() {
            ip if ip != net.addr() => IpNet::new(ip, len.saturating_sub(96)).unwrap_or(net),
            _ => net,
        })
    }
}

impl FromStr for Prefix {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        // The standard parser refuses leading zeroes, which some programs read as octal.
        let net = match text.split_once('/') {
            Some((ip, len)) => {
                ip.parse().ok().zip(len.parse().ok()).and_then(|(ip, len)| IpNet::new(ip, len).ok())
            }
            None => text.parse::<IpAddr>().ok().map(IpNet::from),
        };
        net.map(Self::from).ok_or(RuleError::Prefix)
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Protocol(pub u8);

impl Protocol {
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    const SCTP: Self = Self(132);
    const NAMES: [(&str, Self); 5] = [
        ("tcp", Self::TCP),
        ("udp", Self::UDP),
        ("sctp", Self::SCTP),
        ("icmp", Self(1)),
        ("icmpv6", Self(58)),
    ];

    fn has_ports(self) -> bool {
        [Self::TCP, Self::UDP, Self::SCTP].contains(&self)
    }
}

impl FromStr for Protocol {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let named = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        named
            .map(|&(_, protocol)| protocol)
            .or(text.parse().ok().map(Self))
            .ok_or(RuleError::Protocol)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match Self::NAMES.iter().find(|(_, protocol)| protocol == self) {
            Some((name, _)) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}

impl TryFrom<String> for Protocol {
    type Error = RuleError;

    fn try_from(text: String) -> Result<Self, RuleError> {
        text.parse()
    }
}

impl From<Protocol> for String {
    fn from(protocol: Protocol) -> Self {
        protocol.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_has_one_canonical_form() {
        for (input, canonical) in [
            ("192.0.2.7", "192.0.2.7/32"),
            ("192.0.2.7/24", "192.0.2.0/24"),
            ("::ffff:192.0.2.7", "192.0.2.7/32"),
            ("::ffff:192.0.2.7/120", "192.0.2.0/24"),
            ("::ffff:192.0.2.7/0", "::/0"),
            ("FD00::1/8", "fd00::/8"),
        ] {
            assert_eq!(input.parse::<Prefix>().unwrap().to_string(), canonical);
        }
        for bad in ["", "192.0.2", "192.0.2.0/33", "010.0.0.0/8", "host"] {
            assert_eq!(bad.parse::<Prefix>(), Err(RuleError::Prefix), "{bad}");
        }
    }
}
