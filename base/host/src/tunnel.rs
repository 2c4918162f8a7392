//! A tunnel's state in the kernel: its interface, addresses and routes.
//!
//! All of that outlives the daemon, and is marked so that a later process can find it. Each prefix
//! that is routed into a tunnel also has an `unreachable` route, which names no interface and has the
//! lowest preference. So when the interface or its routes go, packets are refused, and do not leave
//! by the default route.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use crate::Netlink;

/// The flags of a request that creates an object, and fails if it exists already.
const CREATE_FLAGS: u16 = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;

/// The alias that marks an interface as a tunnel of senic's.
const ALIAS: &str = "senic tunnel";

/// The protocol number that marks a route as senic's. No routing daemon is assigned this number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(115);

/// An interface that senic has made.
pub struct TunnelLink {
    pub index: u32,
    pub name: String,
    /// The interface is up and a process has its queues open.
    pub is_in_use: bool,
}

/// One of senic's routes in the main table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TunnelRoute {
    /// Leads into the interface with this index.
    Through { to: IpNet, link: u32 },
    /// Refuses the packets that the other route would have taken. The metric tells whose it is.
    Unreachable { to: IpNet, metric: u32 },
}

impl TunnelRoute {
    /// The metric of the `unreachable` routes of the tunnel with this interface name. It is higher
    /// than any that a host uses.
    pub fn metric_of(interface: &str) -> u32 {
        let hash = interface
            .bytes()
            .fold(0_u32, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
        0x7000_0000 | hash & 0x0fff_ffff
    }

    /// Whether the route is one of the tunnel with this interface index and name.
    pub fn belongs_to(self, index: u32, interface: &str) -> bool {
        match self {
            Self::Through { link, .. } => link == index,
            Self::Unreachable { metric, .. } => metric == Self::metric_of(interface),
        }
    }

    fn to_message(self) -> RouteMessage {
        let (to, kind, scope, attribute) = match self {
            Self::Through { to, link } => {
                (to, RouteType::Unicast, RouteScope::Link, RouteAttribute::Oif(link))
            }
            Self::Unreachable { to, metric } => {
                (to, RouteType::Unreachable, RouteScope::Universe, RouteAttribute::Priority(metric))
            }
        };
        let mut route = RouteMessage::default();
        route.header = RouteHeader {
            address_family: to.addr().into(),
            destination_prefix_length: to.prefix_len(),
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: PROTOCOL,
            scope,
            kind,
            ..RouteHeader::default()
        };
        route.attributes = vec![RouteAttribute::Destination(to.addr().into()), attribute];
        route
    }

    /// Returns `None` unless the message describes one of senic's routes.
    fn from_message(message: Message) -> Option<Self> {
        let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else {
            return None;
        };
        let (mut address, mut link, mut metric) = (None, None, None);
        for attribute in attributes.into_iter().filter(|_| header.protocol == PROTOCOL) {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(ip)) => address = Some(ip.into()),
                RouteAttribute::Destination(RouteAddress::Inet6(ip)) => address = Some(ip.into()),
                RouteAttribute::Oif(index) => link = Some(index),
                RouteAttribute::Priority(priority) => metric = Some(priority),
                _ => {}
            }
        }
        let to = IpNet::new(address?, header.destination_prefix_length).ok()?;
        Some(match header.kind {
            RouteType::Unreachable => Self::Unreachable { to, metric: metric? },
            _ => Self::Through { to, link: link? },
        })
    }
}

impl Netlink {
    /// The interfaces that [`bring_up_tunnel`](Self::bring_up_tunnel) has marked, in any process.
    pub fn tunnel_links(&self) -> io::Result<Vec<TunnelLink>> {
        let tunnel = |message| {
            let Message::NewLink(LinkMessage { header, attributes, .. }) = message else {
                return None;
            };
            attributes.contains(&LinkAttribute::IfAlias(ALIAS.into())).then_some(())?;
            let name = |attribute| {
                if let LinkAttribute::IfName(name) = attribute { Some(name) } else { None }
            };
            Some(TunnelLink {
                index: header.index,
                name: attributes.into_iter().find_map(name)?,
                is_in_use: header.flags.contains(LinkFlags::LowerUp),
            })
        };
        let all = self.transact(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)?;
        Ok(all.into_iter().filter_map(tunnel).collect())
    }

    /// The routes of all tunnels.
    pub fn tunnel_routes(&self) -> io::Result<Vec<TunnelRoute>> {
        let all = self.transact(Message::GetRoute(RouteMessage::default()), NLM_F_DUMP)?;
        Ok(all.into_iter().filter_map(TunnelRoute::from_message).collect())
    }

    pub fn delete_link(&self, link: u32) -> io::Result<()> {
        let mut target = LinkMessage::default();
        target.header.index = link;
        self.transact(Message::DelLink(target), NLM_F_ACK).map(drop)
    }

    /// Marks the link as a tunnel, and brings it up with this MTU and a transmit queue of `queue_len`
    /// packets.
    pub fn bring_up_tunnel(&self, link: u32, mtu: u32, queue_len: u32) -> io::Result<()> {
        let mut change = LinkMessage::default();
        change.header.index = link;
        (change.header.flags, change.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        change.attributes = vec![
            LinkAttribute::Mtu(mtu),
            LinkAttribute::TxQueueLen(queue_len),
            LinkAttribute::IfAlias(ALIAS.into()),
        ];
        self.transact(Message::SetLink(change), NLM_F_ACK).map(drop)
    }

    /// Sets the link's root qdisc to `noqueue`.
    pub fn remove_queueing(&self, link: u32) -> io::Result<()> {
        let mut qdisc = TcMessage::with_index(link.cast_signed());
        qdisc.header.parent = TcHandle::ROOT;
        qdisc.attributes.push(TcAttribute::Kind("noqueue".into()));
        self.transact(Message::NewQueueDiscipline(qdisc), CREATE_FLAGS).map(drop)
    }

    /// Adds an address to the link, without duplicate address detection.
    pub fn add_address(&self, link: u32, address: IpNet) -> io::Result<()> {
        self.transact(Message::NewAddress(address_message(link, address)), CREATE_FLAGS).map(drop)
    }

    pub fn remove_address(&self, link: u32, address: IpNet) -> io::Result<()> {
        self.transact(Message::DelAddress(address_message(link, address)), NLM_F_ACK).map(drop)
    }

    /// Adds a route. Fails rather than replace an existing route.
    pub fn add_route(&self, route: TunnelRoute) -> io::Result<()> {
        self.transact(Message::NewRoute(route.to_message()), CREATE_FLAGS).map(drop)
    }

    pub fn remove_route(&self, route: TunnelRoute) -> io::Result<()> {
        self.transact(Message::DelRoute(route.to_message()), NLM_F_ACK).map(drop)
    }
}

fn address_message(link: u32, address: IpNet) -> AddressMessage {
    let (mut entry, ip) = (AddressMessage::default(), address.addr());
    (entry.header.family, entry.header.index) = (ip.into(), link);
    (entry.header.prefix_len, entry.header.flags) =
        (address.prefix_len(), AddressHeaderFlags::Nodad);
    entry.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    entry
}
