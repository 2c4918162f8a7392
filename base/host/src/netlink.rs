//! Queries links, addresses, routes and neighbours over rtnetlink.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// A snapshot of a network interface, as `ip link` shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub mtu: usize,
    /// The MAC address; `None` unless the interface is Ethernet.
    pub mac: Option<Mac>,
    /// Whether the interface is up and has a carrier.
    pub running: bool,
    pub is_bond: bool,
    /// The id of the attached XDP program, if there is one.
    pub xdp_program: Option<u32>,
    /// The total of receive and transmit errors, in packets.
    pub errors: u64,
    /// The total of packets dropped in both directions, including those that the NIC missed.
    pub drops: u64,
}

/// One of an interface's IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address with its prefix length.
    pub net: IpNet,
    /// The address has global scope, and no other host has been found to have it.
    pub is_global: bool,
    /// The address is deprecated, or is one of IPv6's temporary privacy addresses.
    pub is_transient: bool,
}

/// An entry in the kernel's ARP or IPv6 neighbour table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// The neighbour's MAC address; `None` while it is unresolved.
    pub mac: Option<Mac>,
    /// Whether the entry is stale or failed. The kernel does not check such an entry again until
    /// something uses it.
    pub needs_refresh: bool,
}

/// A blocking rtnetlink socket. Methods that take a `link` take an interface index.
pub struct Netlink(Socket);

impl Netlink {
    pub fn new() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        Ok(Self(socket))
    }

    pub fn link(&self, name: &str) -> io::Result<Link> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        let Some(Message::NewLink(found)) =
            self.transact(Message::GetLink(request), NLM_F_ACK)?.pop()
        else {
            return Err(io::ErrorKind::NotFound.into());
        };
        let running = found.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
        let mut link = Link { index: found.header.index, running, ..Link::default() };
        for attribute in found.attributes {
            match attribute {
                LinkAttribute::LinkInfo(info) => {
                    link.is_bond = info.contains(&LinkInfo::Kind(InfoKind::Bond))
                }
                LinkAttribute::Xdp(parts) => {
                    let id = |part| if let LinkXdp::ProgId(id) = part { Some(id) } else { None };
                    link.xdp_program = parts.into_iter().find_map(id);
                }
                LinkAttribute::Stats64(stats) => {
                    link.errors = stats.rx_errors + stats.tx_errors;
                    link.drops = stats.rx_dropped + stats.rx_missed_errors + stats.tx_dropped;
                }
                LinkAttribute::Mtu(mtu) => link.mtu = mtu as usize,
                LinkAttribute::Address(mac)
                    if found.header.link_layer_type == LinkLayerType::Ether =>
                {
                    link.mac = mac.try_into().ok();
                }
                _ => {}
            }
        }
        Ok(link)
    }

    /// The link's IP addresses, except link-local IPv6. They are in the kernel's order, which puts
    /// a primary address first.
    pub fn addresses(&self, link: u32) -> io::Result<Vec<Address>> {
        let all = self.all_addresses()?.into_iter();
        Ok(all.filter_map(|(owner, address)| (owner == link).then_some(address)).collect())
    }

    /// The addresses that [`Self::addresses`] returns, each with its prefix length.
    pub fn subnets(&self, link: u32) -> io::Result<Vec<IpNet>> {
        Ok(self.addresses(link)?.iter().map(|address| address.net).collect())
    }

    /// The name of the link that has this address.
    pub fn interface_with_address(&self, address: IpAddr) -> io::Result<String> {
        let owner = self.all_addresses()?.into_iter().find(|(_, own)| own.net.addr() == address);
        let index = owner.ok_or(io::ErrorKind::NotFound)?.0;
        Ok(rustix::net::netdevice::index_to_name(&self.0, index)?)
    }

    /// Finds a link that has this MAC address and at least one IP address.
    pub fn link_with_mac(&self, mac: Mac) -> io::Result<Option<Link>> {
        let link = |(index, _)| {
            self.link(&rustix::net::netdevice::index_to_name(&self.0, index).ok()?).ok()
        };
        Ok(self.all_addresses()?.into_iter().filter_map(link).find(|link| link.mac == Some(mac)))
    }

    /// Every address on the host except link-local IPv6, each with its link's index.
    fn all_addresses(&self) -> io::Result<Vec<(u32, Address)>> {
        let address = |message| {
            let Message::NewAddress(found) = message else { return None };
            // On a point-to-point link, `Address` is the far end's and `Local` is ours.
            let ranked = found.attributes.iter().filter_map(|attribute| match *attribute {
                AddressAttribute::Local(ip) => Some((0, ip)),
                AddressAttribute::Address(ip) => Some((1, ip)),
                _ => None,
            });
            let net = IpNet::new(ranked.min()?.1, found.header.prefix_len).ok()?;
            let has = |flag| found.header.flags.contains(flag);
            // IPv6 marks a temporary address with the bit that IPv4 uses for a secondary one.
            let is_temporary = net.addr().is_ipv6() && has(AddressHeaderFlags::Secondary);
            let is_link_local = matches!(net.addr(), IpAddr::V4(ip) if ip.is_link_local());
            let is_global = found.header.scope == AddressScope::Universe
                && !is_link_local
                && !has(AddressHeaderFlags::Dadfailed);
            let is_transient = is_temporary || has(AddressHeaderFlags::Deprecated);
            Some((found.header.index, Address { net, is_global, is_transient }))
        };
        let routable = |(_, own): &(u32, Address)| !matches!(own.net.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local());
        let all = self.transact(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
        Ok(all.into_iter().filter_map(address).filter(routable).collect())
    }

    /// The next hop from `from` to `to` through the link: a gateway, or `to` itself if it is
    /// on-link. `None` if no route leads there through the link.
    pub fn next_hop(&self, link: u32, from: IpAddr, to: IpAddr) -> Option<IpAddr> {
        // Policy routing rules may need the source address. But given a source, IPv6 treats the
        // link as a mere hint and may choose another, so the lookup is repeated without it.
        self.route(link, Some(from), to).or_else(|| self.route(link, None, to))
    }

    /// Whether the kernel's own choice of route to the first address of `to` leads through the link.
    pub fn routes_through(&self, link: u32, to: IpNet) -> bool {
        let route = self.look_up(None, to.network(), None);
        route.is_ok_and(|route| route.attributes.contains(&RouteAttribute::Oif(link)))
    }

    /// Whether the kernel's reverse-path filter (`rp_filter`) drops IPv4 packets from `from` to `to`
    /// that arrive on the link.
    pub fn fails_reverse_path(&self, link: u32, from: IpAddr, to: IpAddr) -> bool {
        let route = self.look_up(Some(from), to, Some(RouteAttribute::Iif(link)));
        // Older kernels answer EXDEV. Newer ones answer EINVAL, as for any martian source.
        route.is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EXDEV | libc::EINVAL)))
    }

    /// Asks the kernel for its route. `link` names the interface by which the packet leaves or arrives.
    fn look_up(
        &self,
        from: Option<IpAddr>,
        to: IpAddr,
        link: Option<RouteAttribute>,
    ) -> io::Result<RouteMessage> {
        let mut request = RouteMessage::default();
        let bits = if to.is_ipv4() { 32 } else { 128 };
        request.header.address_family = to.into();
        request.header.destination_prefix_length = bits;
        request.header.source_prefix_length = from.map_or(0, |_| bits);
        // Without `FibMatch`, the kernel assumes that any address is on-link on the named
        // interface.
        request.header.flags = RouteFlags::FibMatch;
        request.attributes.push(RouteAttribute::Destination(to.into()));
        request
            .attributes
            .extend(link.into_iter().chain(from.map(|from| RouteAttribute::Source(from.into()))));
        match self.transact(Message::GetRoute(request), NLM_F_ACK)?.pop() {
            Some(Message::NewRoute(route)) => Ok(route),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn route(&self, link: u32, from: Option<IpAddr>, to: IpAddr) -> Option<IpAddr> {
        let route = self.look_up(from, to, Some(RouteAttribute::Oif(link))).ok()?;
        let through = |attribute| match attribute {
            &RouteAttribute::Oif(index) => (index == link).then_some(&route.attributes),
            RouteAttribute::MultiPath(hops) => {
                hops.iter().find(|hop| hop.interface_index == link).map(|hop| &hop.attributes)
            }
            _ => None,
        };
        let gateway = |attribute: &RouteAttribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(ip)) => Some(ip.into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip))
            | RouteAttribute::Via(RouteVia::Inet6(ip)) => Some(ip.into()),
            _ => None,
        };
        match route.header.kind {
            RouteType::Local => Some(to),
            RouteType::Unicast => Some(
                route.attributes.iter().find_map(through)?.iter().find_map(gateway).unwrap_or(to),
            ),
            _ => None,
        }
    }

    /// The kernel's neighbour table, keyed by link index and IP address.
    pub fn neighbours(&self) -> io::Result<HashMap<(u32, IpAddr), Neighbour>> {
        let entry = |message| {
            let Message::NewNeighbour(found) = message else { return None };
            let (mut ip, mut mac) = (None, None);
            for attribute in found.attributes {
                match attribute {
                    NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                        ip = Some(v4.into())
                    }
                    NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                        ip = Some(v6.into())
                    }
                    NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
                    _ => {}
                }
            }
            let needs_refresh =
                matches!(found.header.state, NeighbourState::Stale | NeighbourState::Failed);
            Some(((found.header.ifindex, ip?), Neighbour { mac, needs_refresh }))
        };
        let all = self.transact(Message::GetNeighbour(NeighbourMessage::default()), NLM_F_DUMP)?;
        Ok(all.into_iter().filter_map(entry).collect())
    }

    /// Makes the kernel resolve or check a neighbour, as it would if it sent a packet there. Do not
    /// call this for a permanent entry, which would stop being permanent.
    pub fn resolve(&self, link: u32, ip: IpAddr) -> io::Result<()> {
        let mut entry = NeighbourMessage::default();
        (entry.header.family, entry.header.ifindex) = (ip.into(), link);
        entry.header.flags = NeighbourFlags::Use;
        entry.attributes.push(NeighbourAttribute::Destination(ip.into()));
        self.transact(Message::NewNeighbour(entry), NLM_F_ACK | NLM_F_CREATE).map(drop)
    }

    /// Sends a request and reads the reply to its end, so that nothing is left over for the next
    /// request. Messages that this release cannot parse are skipped.
    pub(crate) fn transact(&self, request: Message, flags: u16) -> io::Result<Vec<Message>> {
        self.0.send(&serialize_request(request, flags), 0)?;
        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(&length) = rest.first_chunk() {
                match NetlinkMessage::<Message>::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(reply)) => replies.push(reply),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(replies),
                    _ => {}
                }
                let length = (u32::from_ne_bytes(length) as usize).max(1).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
            }
        }
    }
}

/// Serialises a request with these flags in addition to `NLM_F_REQUEST`.
pub(crate) fn serialize_request(request: Message, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
