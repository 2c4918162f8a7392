//! Asks the kernel how it routes a packet.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteNextHopFlags, RouteType, RouteVia,
};

use crate::Netlink;

impl Netlink {
    /// The next hops from `from` to `to` through the link: gateways, or `to` itself if it is
    /// on-link. Empty if no route leads there through the link.
    pub fn next_hops(&self, link: u32, from: IpAddr, to: IpAddr) -> Vec<IpAddr> {
        // Policy routing rules may need the source address. But given a source, IPv6 treats the
        // link as a mere hint and may choose another, so the lookup is repeated without it.
        let through_link = |from| {
            let look_up =
                |flags| self.look_up(from, to, Some(RouteAttribute::Oif(link)), flags).ok();
            // Without `FibMatch`, the kernel assumes that any address is on-link on the named
            // interface. With it, a route may name only the id of a nexthop object.
            let route = look_up(RouteFlags::FibMatch)?;
            let names_hops = |attribute: &_| {
                matches!(attribute, RouteAttribute::Oif(_) | RouteAttribute::MultiPath(_))
            };
            let route = if route.attributes.iter().any(names_hops) {
                route
            } else {
                look_up(RouteFlags::empty())?
            };
            Some(hops_through(&route, link, to)).filter(|hops| !hops.is_empty())
        };
        through_link(Some(from)).or_else(|| through_link(None)).unwrap_or_default()
    }

    /// The next hop that the kernel chooses for a socket that names no interface, if that is on the
    /// link.
    pub fn chosen_hop(&self, link: u32, from: IpAddr, to: IpAddr) -> Option<IpAddr> {
        hops_through(&self.look_up(Some(from), to, None, RouteFlags::empty()).ok()?, link, to).pop()
    }

    /// Whether every next hop of the kernel's route from `from` to `to` is on the link.
    pub fn leaves_only_by(&self, link: u32, from: IpAddr, to: IpAddr) -> bool {
        let is_elsewhere = |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::MultiPath(hops) if hops.iter().any(|hop| hop.interface_index != link));
        self.look_up(Some(from), to, None, RouteFlags::FibMatch).is_ok_and(|route| {
            !hops_through(&route, link, to).is_empty() && !route.attributes.iter().any(is_elsewhere)
        })
    }

    /// Whether the kernel's own choice of route to the first address of `to` leads through the link.
    pub fn routes_through(&self, link: u32, to: IpNet) -> bool {
        let route = self.look_up(None, to.network(), None, RouteFlags::FibMatch);
        route.is_ok_and(|route| route.attributes.contains(&RouteAttribute::Oif(link)))
    }

    /// Whether the kernel's reverse-path filter (`rp_filter`) drops IPv4 packets from `from` to `to`
    /// that arrive on the link.
    pub fn fails_reverse_path(&self, link: u32, from: IpAddr, to: IpAddr) -> bool {
        let route =
            self.look_up(Some(from), to, Some(RouteAttribute::Iif(link)), RouteFlags::FibMatch);
        // Older kernels answer EXDEV. Newer ones answer EINVAL, as for any martian source.
        route.is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EXDEV | libc::EINVAL)))
    }

    /// Asks the kernel for its route. `link` names the interface by which the packet leaves or arrives.
    fn look_up(
        &self,
        from: Option<IpAddr>,
        to: IpAddr,
        link: Option<RouteAttribute>,
        flags: RouteFlags,
    ) -> io::Result<RouteMessage> {
        let mut request = RouteMessage::default();
        let bits = if to.is_ipv4() { 32 } else { 128 };
        request.header.address_family = to.into();
        request.header.destination_prefix_length = bits;
        request.header.source_prefix_length = from.map_or(0, |_| bits);
        request.header.flags = flags;
        request.attributes.push(RouteAttribute::Destination(to.into()));
        request
            .attributes
            .extend(link.into_iter().chain(from.map(|from| RouteAttribute::Source(from.into()))));
        match self.transact(Message::GetRoute(request), NLM_F_ACK)?.pop() {
            Some(Message::NewRoute(route)) => Ok(route),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

/// The live next hops on the link of a route to `to`.
fn hops_through(route: &RouteMessage, link: u32, to: IpAddr) -> Vec<IpAddr> {
    let gateway = |attribute: &RouteAttribute| match *attribute {
        RouteAttribute::Gateway(RouteAddress::Inet(ip)) => Some(ip.into()),
        RouteAttribute::Gateway(RouteAddress::Inet6(ip))
        | RouteAttribute::Via(RouteVia::Inet6(ip)) => Some(ip.into()),
        _ => None,
    };
    let hop = |attributes: &[_]| attributes.iter().find_map(gateway).unwrap_or(to);
    let hops = |attribute: &RouteAttribute| match attribute {
        &RouteAttribute::Oif(index) if index == link => vec![hop(&route.attributes)],
        RouteAttribute::MultiPath(hops) => hops
            .iter()
            .filter(|one| {
                one.interface_index == link && !one.flags.contains(RouteNextHopFlags::Dead)
            })
            .map(|one| hop(&one.attributes))
            .collect(),
        _ => Vec::new(),
    };
    match route.header.kind {
        RouteType::Local => vec![to],
        RouteType::Unicast => route.attributes.iter().flat_map(hops).collect(),
        _ => Vec::new(),
    }
}
