//! The file as it is written. A value that is wrong by itself is refused here.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use senic_wire::{Name, PublicKey, Window};
use serde::Deserialize;
use serde::de::{self, Deserializer, Visitor};
use toml::Spanned;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct File {
    pub(crate) name: Text<Name>,
    pub(crate) key_file: PathBuf,
    pub(crate) socket: Option<PathBuf>,
    pub(crate) cores: Option<Spanned<Vec<usize>>>,
    pub(crate) port: Option<Spanned<u16>>,
    pub(crate) peer_timeout: Option<Spanned<Text<Duration>>>,
    pub(crate) rekey_interval: Option<Spanned<Text<Duration>>>,
    pub(crate) spin: Option<Text<Spin>>,
    pub(crate) window: Option<Text<Window>>,
    #[serde(default)]
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) rail: Vec<Rail>,
    #[serde(default)]
    pub(crate) group: Vec<Group>,
    #[serde(default)]
    pub(crate) peer: Vec<Peer>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Limits {
    pub(crate) memory_per_user: Option<Text<Bytes>>,
    pub(crate) memory_per_peer: Option<Text<Bytes>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rail {
    pub(crate) interface: Spanned<Text<Interface>>,
    #[serde(default)]
    pub(crate) backend: Backend,
    pub(crate) address: Option<Text<IpAddr>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// `xdp` if it works, and otherwise `udp`.
    #[default]
    Auto,
    Xdp,
    Udp,
    Tcp,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Peer {
    pub(crate) name: Spanned<Text<Name>>,
    pub(crate) public_key: Spanned<Text<PublicKey>>,
    pub(crate) addresses: Spanned<Vec<Spanned<Text<Address>>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Group {
    pub(crate) name: Spanned<Text<Name>>,
    pub(crate) rails: Spanned<Vec<Spanned<Text<Interface>>>>,
    pub(crate) weights: Option<Spanned<Vec<u16>>>,
}

/// A value that is written as a string.
pub(crate) struct Text<T>(pub(crate) T);

pub(crate) trait Value: Sized {
    const EXPECTED: &str;

    fn parse(text: &str) -> Result<Self, String>;
}

impl<'de, T: Value> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expecting(&'static str);

        impl Visitor<'_> for Expecting {
            type Value = String;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.0)
            }

            fn visit_str<E>(self, text: &str) -> Result<String, E> {
                Ok(text.into())
            }
        }

        let text = deserializer.deserialize_str(Expecting(T::EXPECTED))?;
        let refuse = |cause| de::Error::custom(format!("{:.80}: {cause}", format!("{text:?}")));
        T::parse(text.trim()).map(Self).map_err(refuse)
    }
}

fn expected<T: Value>() -> String {
    format!("expected {}", T::EXPECTED)
}

impl Value for Name {
    const EXPECTED: &str = "a name in quotes";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse::<Self>().map_err(|error| error.to_string())
    }
}

impl Value for PublicKey {
    const EXPECTED: &str = "a public key in quotes";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse::<Self>().map_err(|error| error.to_string())
    }
}

impl Value for Duration {
    const EXPECTED: &str = "a time with its unit, such as \"30s\" or \"500ms\"";

    fn parse(text: &str) -> Result<Self, String> {
        humantime::parse_duration(text).map_err(|_| expected::<Self>())
    }
}

pub(crate) struct Spin(pub(crate) Duration);

impl Value for Spin {
    const EXPECTED: &str = "a time such as \"100us\", or \"forever\"";

    fn parse(text: &str) -> Result<Self, String> {
        let time = if text == "forever" { Ok(Duration::MAX) } else { Duration::parse(text) };
        time.map(Self).map_err(|_| expected::<Self>())
    }
}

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
        usable(text.parse().map_err(|_| expected::<Self>())?)
    }
}

/// An address, and its port if that is not this node's own.
pub(crate) struct Address(pub(crate) IpAddr, pub(crate) Option<u16>);

impl Value for Address {
    const EXPECTED: &str = "an IP address or IP:PORT, with no prefix length and no host name";

    fn parse(text: &str) -> Result<Self, String> {
        match (text.parse::<SocketAddr>(), text.parse()) {
            (Ok(both), _) if both.port() != 0 => Ok(Self(usable(both.ip())?, Some(both.port()))),
            (_, Ok(ip)) => Ok(Self(usable(ip)?, None)),
            _ => Err(expected::<Self>()),
        }
    }
}

fn usable(ip: IpAddr) -> Result<IpAddr, String> {
    match ip.to_canonical() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            Err("a link-local IPv6 address cannot be used; give the interface another".into())
        }
        ip if ip.is_unspecified() || ip.is_multicast() => Err("not one host's address".into()),
        ip => Ok(ip),
    }
}
