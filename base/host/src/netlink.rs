//! Queries links, addresses and neighbours over rtnetlink.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoPortKind, InfoTun, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType,
    LinkMessage, LinkXdp,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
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
    /// Whether the interface is a member of a VRF.
    pub is_in_vrf: bool,
    /// How many descriptors a TUN interface has open, attached or not. Zero for other kinds.
    pub tun_queues: u32,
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
                    link.is_bond = info.contains(&LinkInfo::Kind(InfoKind::Bond));
                    link.is_in_vrf = info.contains(&LinkInfo::PortKind(InfoPortKind::Vrf));
                    link.tun_queues = info.iter().map(tun_queues).sum();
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

    /// The addresses of all links.
    pub fn host_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(self.all_addresses()?.iter().map(|(_, own)| own.net.addr()).collect())
    }

    /// The name of a link whose subnet holds this address.
    pub fn interface_on_subnet_of(&self, address: IpAddr) -> Option<String> {
        let all = self.all_addresses().ok()?;
        let (index, _) = all.iter().find(|(_, own)| own.net.contains(&address))?;
        rustix::net::netdevice::index_to_name(&self.0, *index).ok()
    }

    /// The interface of a rail that is configured by `name`, by `address`, or by both.
    pub fn rail_interface(&self, name: Option<&str>, address: Option<IpAddr>) -> Option<String> {
        name.map(String::from).or_else(|| self.interface_with_address(address?).ok())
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

/// The number of queues that this part of a TUN interface's description counts.
fn tun_queues(info: &LinkInfo) -> u32 {
    /// `IFLA_TUN_NUM_QUEUES` and `IFLA_TUN_NUM_DISABLED_QUEUES`.
    const KINDS: [u16; 2] = [8, 9];
    let LinkInfo::Data(InfoData::Tun(attributes)) = info else { return 0 };
    let count = |attribute: &InfoTun| {
        let mut value = [0; 4];
        if KINDS.contains(&attribute.kind()) && attribute.value_len() == value.len() {
            attribute.emit_value(&mut value);
        }
        u32::from_ne_bytes(value)
    };
    attributes.iter().map(count).sum()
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
