//! Validates the `[[rail]]` entries.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use senic_wire::limits::{MAX_RAILS, MAX_SHARDS};
use toml::Spanned;

use crate::source::{Invalid, invalid};
use crate::{Backend, schema};

/// The MTU of a `dpdk` rail that sets none.
const DEFAULT_DPDK_MTU: usize = 1500;

/// A validated `[[rail]]` entry: one network interface that senic sends and receives on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    /// The interface's name; `None` to use the interface that has `address`. A `dpdk` rail needs no
    /// kernel interface, so there this is only the rail's name.
    pub interface: Option<String>,
    pub backend: Backend,
    /// The local IP address; `None` to use the interface's first address of each family.
    pub address: Option<IpAddr>,
    /// How many workers share the rail.
    pub workers: usize,
    pub xdp: XdpOptions,
    /// The DPDK settings, which are present exactly if `backend` is `dpdk`.
    pub dpdk: Option<DpdkRail>,
}

/// The tuning options of the `xdp` backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpOptions {
    /// Whether the worker runs the driver's receive work itself, with `SO_BUSY_POLL`.
    pub busy_poll: bool,
    /// Whether the kernel receives in NAPI threads on the workers' cores.
    pub threaded_napi: bool,
    /// Whether packet memory comes from huge pages.
    pub huge_pages: bool,
    /// Whether to use copy mode even if the driver supports zero-copy.
    pub copy_mode: bool,
}

/// A `dpdk` rail's device, and the IP settings that the kernel would hold for any other rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DpdkRail {
    /// A PCI address or `--vdev` string, with any options after a comma.
    pub device: String,
    pub mtu: usize,
    address: IpAddr,
    /// The on-link subnet; `None` if the address was given without a prefix length.
    subnet: Option<IpNet>,
    /// The router for addresses outside `subnet`.
    gateway: Option<IpAddr>,
}

impl DpdkRail {
    /// The next hop towards `to`: `to` itself if it is on-link, and otherwise the gateway. `None`
    /// if `to` is unreachable. With no subnet, every address of the rail's family counts as
    /// on-link.
    pub fn next_hop(&self, to: IpAddr) -> Option<IpAddr> {
        match self.subnet {
            _ if to.is_ipv4() != self.address.is_ipv4() => None,
            Some(subnet) if !subnet.contains(&to) => self.gateway,
            _ => Some(to),
        }
    }
}

/// Shows a rail as the file names it: by its interface, or else by its address.
impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.interface {
            Some(interface) => f.write_str(interface),
            None => self.address.iter().try_for_each(|address| address.fmt(f)),
        }
    }
}

/// Validates all entries, and checks that no two describe the same rail. `port` is the node's first
/// port.
pub(crate) fn validate(entries: &[Spanned<schema::Rail>], port: u16) -> Result<Vec<Rail>, Invalid> {
    let mut rails = Vec::<Rail>::new();
    for entry in entries {
        let (rail, interface) = (rail(entry, port)?, &entry.get_ref().interface);
        let invalid =
            |cause| Err((Some(interface.as_ref().map_or(entry.span(), Spanned::span)), cause));
        let clashes =
            |other: &Rail| match (&other.dpdk, &rail.dpdk, other.address.zip(rail.address)) {
                (Some(one), Some(two), _) if name(&one.device) == name(&two.device) => true,
                (_, _, Some((one, two))) => one == two,
                _ => other.interface == rail.interface,
            };
        if rail.interface.is_none() && rail.address.is_none() {
            return invalid("a rail needs an `interface` or an `address`".into());
        }
        if rails.iter().any(clashes) {
            return invalid(format!("{rail} is a rail already"));
        }
        if rails.len() == MAX_RAILS {
            return invalid(format!("a node is limited to {MAX_RAILS} rails"));
        }
        rails.push(rail);
    }
    if rails.is_empty() {
        return Err((None, "there is no rail; add a [[rail]] with an `interface`".into()));
    }
    Ok(rails)
}

fn rail(entry: &Spanned<schema::Rail>, port: u16) -> Result<Rail, Invalid> {
    let written @ schema::Rail { interface, backend, address, workers, .. } = entry.get_ref();
    let max_workers = MAX_SHARDS.min(usize::from(u16::MAX - port) + 1);
    match workers {
        Some(count) if !(1..=max_workers).contains(count.get_ref()) => {
            return invalid(
                count,
                format!("a rail has 1 to {max_workers} workers, each with a port"),
            );
        }
        Some(count) if *count.get_ref() > 1 && *backend == Backend::Tcp => {
            return invalid(count, "a tcp rail has one worker".into());
        }
        _ => {}
    }
    let option = |value: &Option<Spanned<bool>>| match value {
        Some(on) if *on.get_ref() && !matches!(backend, Backend::Auto | Backend::Xdp) => {
            invalid(on, "only the xdp backend has this option".into())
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

/// Validates an entry's DPDK keys. Returns `None` for another backend, which must not use those
/// keys.
fn dpdk(entry: &Spanned<schema::Rail>) -> Result<Option<DpdkRail>, Invalid> {
    let schema::Rail { backend, address, device, gateway, mtu, .. } = entry.get_ref();
    let subnet = address.as_ref().and_then(|address| address.get_ref().0.1);
    if *backend != Backend::Dpdk {
        if let Some(address) = address.as_ref().filter(|_| subnet.is_some()) {
            return invalid(address, "expected an IP address, with no prefix length".into());
        }
        let span = device.as_ref().map(Spanned::span).or(gateway.as_ref().map(Spanned::span));
        return match span.or(mtu.as_ref().map(Spanned::span)) {
            None => Ok(None),
            span => Err((span, "only a rail with backend = \"dpdk\" has this key".into())),
        };
    }
    let Some((device, address)) = device.as_ref().zip(address.as_ref()) else {
        return invalid(entry, "a dpdk rail needs a `device` and an `address`".into());
    };
    if let Some(gateway) = gateway
        && subnet.is_none_or(|subnet| !subnet.contains(&gateway.get_ref().0))
    {
        return invalid(
            gateway,
            "give `address` the prefix length of a subnet that holds this".into(),
        );
    }
    if let Some(mtu) = mtu.as_ref().filter(|mtu| !(1280..=9216).contains(mtu.get_ref())) {
        return invalid(mtu, "a rail's MTU is 1280 to 9216".into());
    }
    Ok(Some(DpdkRail {
        device: device.get_ref().0.0.clone(),
        mtu: mtu.as_ref().map_or(DEFAULT_DPDK_MTU, |mtu| *mtu.get_ref()),
        address: address.get_ref().0.0,
        subnet,
        gateway: gateway.as_ref().map(|gateway| gateway.get_ref().0),
    }))
}

/// A DPDK device string without the options that follow its first comma.
fn name(device: &str) -> &str {
    device.split(',').next().unwrap_or(device)
}
