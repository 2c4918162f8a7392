//! Parses single configuration values. Errors that show in one value alone are reported here;
//! `validate` checks values against each other.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use senic_wire::{Name, Prefix, Protocol, PublicKey, Window};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, SeqAccess, Visitor};

/// Deserialises a `T` from a TOML string, by [`Value::parse`].
pub(crate) struct Text<T>(pub(crate) T);

/// A type that can be parsed from a configuration value.
pub(crate) trait Value: Sized {
    /// A description of the valid values, which follows "expected" in error messages.
    const EXPECTED: &str;
    /// Whether a TOML integer is accepted as well as a string.
    const MAY_BE_NUMBER: bool = false;

    fn parse(text: &str) -> Result<Self, String>;
}

impl<'de, T: Value> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expecting<T>(PhantomData<T>);

        impl<T: Value> Visitor<'_> for Expecting<T> {
            type Value = String;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(T::EXPECTED)
            }

            fn visit_str<E>(self, text: &str) -> Result<String, E> {
                Ok(text.into())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<String, E> {
                let type_error = || E::invalid_type(de::Unexpected::Signed(number), &self);
                T::MAY_BE_NUMBER.then(|| number.to_string()).ok_or_else(type_error)
            }
        }

        let text = deserializer.deserialize_any(Expecting::<T>(PhantomData))?;
        let invalid = |cause| de::Error::custom(format!("{}: {cause}", crate::quote(&text)));
        T::parse(text.trim()).map(Self).map_err(invalid)
    }
}

fn expected<T: Value>() -> String {
    format!("expected {}", T::EXPECTED)
}

/// Implements [`Value`] through `FromStr`, for types whose own parse errors are clear enough.
macro_rules! value_from_str {
    ($type:ty, $expected:literal, $may_be_number:literal) => {
        impl Value for $type {
            const EXPECTED: &str = $expected;
            const MAY_BE_NUMBER: bool = $may_be_number;

            fn parse(text: &str) -> Result<Self, String> {
                text.parse::<Self>().map_err(|error| error.to_string())
            }
        }
    };
}

value_from_str!(Name, "a name in quotes", false);
value_from_str!(PublicKey, "a public key in quotes", false);
value_from_str!(Prefix, "an address or prefix in quotes", false);
value_from_str!(Protocol, "a protocol's name or number", true);

impl Value for Duration {
    const EXPECTED: &str = "a time with its unit, such as \"30s\" or \"500ms\"";

    fn parse(text: &str) -> Result<Self, String> {
        humantime::parse_duration(text).map_err(|_| expected::<Self>())
    }
}

/// How long an idle worker polls. `"forever"` becomes `Duration::MAX`.
pub(crate) struct Spin(pub(crate) Duration);

impl Value for Spin {
    const EXPECTED: &str = "a time such as \"100us\", or \"forever\"";

    fn parse(text: &str) -> Result<Self, String> {
        let time = if text == "forever" { Ok(Duration::MAX) } else { Duration::parse(text) };
        time.map(Self).map_err(|_| expected::<Self>())
    }
}

/// A size in bytes, written with a unit.
pub(crate) struct Bytes(pub(crate) u64);

impl Value for Bytes {
    const EXPECTED: &str = "a size with its unit, such as \"64KiB\" or \"2GiB\"";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map(|size: bytesize::ByteSize| Self(size.0)).map_err(|_| expected::<Self>())
    }
}

impl Value for Window {
    const EXPECTED: &str = Bytes::EXPECTED;

    fn parse(text: &str) -> Result<Self, String> {
        Self::new(Bytes::parse(text)?.0).map_err(|error| error.to_string())
    }
}

/// A valid name for a Linux network interface.
pub(crate) struct Interface(pub(crate) String);

impl Value for Interface {
    const EXPECTED: &str = "an interface's name, as `ip link` shows it, in quotes";

    fn parse(text: &str) -> Result<Self, String> {
        let plain = |byte: u8| byte.is_ascii_graphic() && !b"/:".contains(&byte);
        let valid = (1..16).contains(&text.len()) && text.bytes().all(plain);
        valid.then(|| Self(text.into())).ok_or_else(expected::<Self>)
    }
}

impl Value for IpAddr {
    const EXPECTED: &str = "an IP address, with no prefix length";

    fn parse(text: &str) -> Result<Self, String> {
        check_unicast(text.parse().map_err(|_| expected::<Self>())?)
    }
}

/// An address to listen on, whose port must not be zero.
impl Value for SocketAddr {
    const EXPECTED: &str = "an IP address and a port, such as \"127.0.0.1:9364\" or \"[::]:9364\"";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().ok().filter(|address: &Self| address.port() != 0).ok_or_else(expected::<Self>)
    }
}

/// A rail's address, and its subnet if that is given.
pub(crate) struct LocalAddress(pub(crate) IpAddr, pub(crate) Option<IpNet>);

impl Value for LocalAddress {
    const EXPECTED: &str = "an IP address";

    fn parse(text: &str) -> Result<Self, String> {
        let subnet = text.contains('/').then(|| IpNet::parse(text)).transpose()?;
        let ip = subnet.map_or_else(|| IpAddr::parse(text), |subnet| Ok(subnet.addr()))?;
        Ok(Self(ip, subnet))
    }
}

/// A device as DPDK names it, and perhaps its options after a comma.
pub(crate) struct Device(pub(crate) String);

impl Value for Device {
    const EXPECTED: &str = "a PCI address such as \"0000:3b:00.0\", or a `--vdev` string";

    fn parse(text: &str) -> Result<Self, String> {
        let valid = text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.len() <= 1024
            && !text.contains(char::is_control);
        valid.then(|| Self(text.into())).ok_or_else(expected::<Self>)
    }
}

/// A peer's IP address and port. The port is `None` if it is left out, and then defaults to this
/// node's.
pub(crate) struct Address(pub(crate) IpAddr, pub(crate) Option<u16>);

impl Value for Address {
    const EXPECTED: &str = "an IP address or IP:PORT, with no prefix length and no host name";

    fn parse(text: &str) -> Result<Self, String> {
        match (text.parse::<SocketAddr>(), text.parse()) {
            (Ok(both), _) if both.port() != 0 => {
                Ok(Self(check_unicast(both.ip())?, Some(both.port())))
            }
            (_, Ok(ip)) => Ok(Self(check_unicast(ip)?, None)),
            _ => Err(expected::<Self>()),
        }
    }
}

/// Checks that an address can belong to a rail or a peer. Converts IPv4-mapped IPv6 to IPv4.
fn check_unicast(ip: IpAddr) -> Result<IpAddr, String> {
    match ip.to_canonical() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            Err("a link-local IPv6 address cannot be used; give the interface another".into())
        }
        ip if ip.is_unspecified() || ip.is_multicast() => Err("not one host's address".into()),
        ip => Ok(ip),
    }
}

impl Value for PathBuf {
    const EXPECTED: &str = "a file's path in quotes";

    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| text.into()).ok_or_else(expected::<Self>)
    }
}

/// An address with its prefix length, as an interface has it.
impl Value for IpNet {
    const EXPECTED: &str = "an address with its prefix length, such as \"10.78.0.1/24\"";

    fn parse(text: &str) -> Result<Self, String> {
        let (ip, len) = text.split_once('/').ok_or_else(expected::<Self>)?;
        let ip = IpAddr::parse(ip)?;
        len.parse().ok().and_then(|len| Self::new(ip, len).ok()).ok_or_else(expected::<Self>)
    }
}

/// A range of channel ports, or a single port.
impl Value for RangeInclusive<u16> {
    const EXPECTED: &str = "a port, or a range such as \"9000-9099\"";
    const MAY_BE_NUMBER: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = first
            .trim()
            .parse()
            .ok()
            .zip(last.trim().parse().ok())
            .map(|(first, last)| first..=last);
        range.filter(|range| !range.is_empty()).ok_or_else(expected::<Self>)
    }
}

/// A uid, written as a number or as a user name on this host.
pub(crate) struct UserId(pub(crate) u32);

impl Value for UserId {
    const EXPECTED: &str = "a user's name or number";
    const MAY_BE_NUMBER: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let named = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        text.parse().ok().or_else(named).map(Self).ok_or("this host has no such user".into())
    }
}

/// A gid, written as a number or as a group name on this host.
pub(crate) struct GroupId(pub(crate) u32);

impl Value for GroupId {
    const EXPECTED: &str = "a group's name or number";
    const MAY_BE_NUMBER: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let named = || Some(nix::unistd::Group::from_name(text).ok()??.gid.as_raw());
        text.parse().ok().or_else(named).map(Self).ok_or("this host has no such group".into())
    }
}

/// A list, which needs no brackets if it has one item.
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<'de, T: Value> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: Value> Visitor<'de> for Items<T> {
            type Value = Vec<Text<T>>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{}, or a list of such", T::EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Text::deserialize(text.into_deserializer()).map(|one| vec![one])
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
                Text::deserialize(number.into_deserializer()).map(|one| vec![one])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        let items = deserializer.deserialize_any(Items(PhantomData))?;
        Ok(Self(items.into_iter().map(|item| item.0).collect()))
    }
}
