//! The `[[rail]]` entries.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use senic_wire::limits::{MAX_RAILS, MAX_SHARDS};
use toml::Spanned;

use crate::source::{Refusal, refuse};
use crate::{Backend, schema};

const DPDK_MTU: usize = 1500;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    /// None is the one that has the address. For a `dpdk` rail it is only a name.
    pub interface: Option<String>,
    pub backend: Backend,
    /// None is the interface's first address of each family.
    pub address: Option<IpAddr>,
    pub workers: usize,
    pub xdp: XdpOptions,
    /// Set if that is its backend.
    pub dpdk: Option<DpdkRail>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpOptions {
    pub busy_poll: bool,
    pub threaded_napi: bool,
    pub huge_pages: bool,
    /// Copy mode, even if the driver has zero-copy.
    pub copy_mode: bool,
}

/// What the kernel would otherwise know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DpdkRail {
    pub device: String,
    pub mtu: usize,
    address: IpAddr,
    subnet: Option<IpNet>,
    gateway: Option<IpAddr>,
}

impl DpdkRail {
    /// With no subnet, every address of the rail's family is taken to be a neighbour.
    pub fn next_hop(&self, to: IpAddr) -> Option<IpAddr> {
        match self.subnet {
            _ if to.is_ipv4() != self.address.is_ipv4() => None,
            Some(subnet) if !subnet.contains(&to) => self.gateway,
            _ => Some(to),
        }
    }
}

/// As the file names it.
impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.interface {
            Some(interface) => f.write_str(interface),
            None => self.address.iter().try_for_each(|address| address.fmt(f)),
        }
    }
}

pub(crate) fn validate(entries: &[Spanned<schema::Rail>], port: u16) -> Result<Vec<Rail>, Refusal> {
    let mut rails = Vec::<Rail>::new();
    for entry in entries {
        let (rail, interface) = (rail(entry, port)?, &entry.get_ref().interface);
        let refuse =
            |cause| Err((Some(interface.as_ref().map_or(entry.span(), Spanned::span)), cause));
        let clashes =
            |other: &Rail| match (&other.dpdk, &rail.dpdk, other.address.zip(rail.address)) {
                (Some(one), Some(two), _) if name(&one.device) == name(&two.device) => true,
                (_, _, Some((one, two))) => one == two,
                _ => other.interface == rail.interface,
            };
        if rail.interface.is_none() && rail.address.is_none() {
            return refuse("a rail needs an `interface` or an `address`".into());
        }
        if rails.iter().any(clashes) {
            return refuse(format!("{rail} is a rail already"));
        }
        if rails.len() == MAX_RAILS {
            return refuse(format!("a node is limited to {MAX_RAILS} rails"));
        }
        rails.push(rail);
    }
    if rails.is_empty() {
        return Err((None, "there is no rail; add a [[rail]] with an `interface`".into()));
    }
    Ok(rails)
}

fn rail(entry: &Spanned<schema::Rail>, port: u16) -> Result<Rail, Refusal> {
    let written @ schema::Rail { interface, backend, address, workers, .. } = entry.get_ref();
    let most = MAX_SHARDS.min(usize::from(u16::MAX - port) + 1);
    match workers {
        Some(count) if !(1..=most).contains(count.get_ref()) => {
            return refuse(count, format!("a rail has 1 to {most} workers, each with a port"));
        }
        Some(count) if *count.get_ref() > 1 && *backend == Backend::Tcp => {
            return refuse(count, "a tcp rail has one worker".into());
        }
        _ => {}
    }
    let option = |value: &Option<Spanned<bool>>| match value {
        Some(on) if *on.get_ref() && !matches!(backend, Backend::Auto | Backend::Xdp) => {
            refuse(on, "only the xdp backend has this option".into())
        }
        value => Ok(value.as_ref().is_some_and(|on| *on.get_ref())),
    };
    let dpdk = dpdk(entry)?;
    let named = interface.as_ref().map(|name| name.get_ref().0.0.clone());
    Ok(Rail {
        interface: named.or(dpdk.as_ref().map(|dpdk| name(&dpdk.device).into())),
        backend: *backend,
        address: address.as_ref().map(|address| address.get_ref().0.0),
        workers: workers.as_ref().map_or(1, |count| *count.get_ref()),
        xdp: XdpOptions {
            busy_poll: option(&written.busy_poll)?,
            threaded_napi: option(&written.threaded_napi)?,
            huge_pages: option(&written.huge_pages)?,
            copy_mode: option(&written.copy_mode)?,
        },
        dpdk,
    })
}

fn dpdk(entry: &Spanned<schema::Rail>) -> Result<Option<DpdkRail>, Refusal> {
    let schema::Rail { backend, address, device, gateway, mtu, .. } = entry.get_ref();
    let subnet = address.as_ref().and_then(|address| address.get_ref().0.1);
    if *backend != Backend::Dpdk {
        if let Some(address) = address.as_ref().filter(|_| subnet.is_some()) {
            return refuse(address, "expected an IP address, with no prefix length".into());
        }
        let span = device.as_ref().map(Spanned::span).or(gateway.as_ref().map(Spanned::span));
        return match span.or(mtu.as_ref().map(Spanned::span)) {
            None => Ok(None),
            span => Err((span, "only a rail with backend = \"dpdk\" has this key".into())),
        };
    }
    let Some((device, address)) = device.as_ref().zip(address.as_ref()) else {
        return refuse(entry, "a dpdk rail needs a `device` and an `address`".into());
    };
    if let Some(gateway) = gateway
        && subnet.is_none_or(|subnet| !subnet.contains(&gateway.get_ref().0))
    {
        return refuse(
            gateway,
            "give `address` the prefix length of a subnet that holds this".into(),
        );
    }
    if let Some(mtu) = mtu.as_ref().filter(|mtu| !(1280..=9216).contains(mtu.get_ref())) {
        return refuse(mtu, "a rail's MTU is 1280 to 9216".into());
    }
    Ok(Some(DpdkRail {
        device: device.get_ref().0.0.clone(),
        mtu: mtu.as_ref().map_or(DPDK_MTU, |mtu| *mtu.get_ref()),
        address: address.get_ref().0.0,
        subnet,
        gateway: gateway.as_ref().map(|gateway| gateway.get_ref().0),
    }))
}

/// Without its options.
fn name(device: &str) -> &str {
    device.split(',').next().unwrap_or(device)
}
