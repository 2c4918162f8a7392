//! Configures an interface that senic has created: its state, qdisc, addresses and routes.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use crate::Netlink;

/// The flags of a request that creates an object, and fails if it exists already.
const CREATE_FLAGS: u16 = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;

impl Netlink {
    /// Brings the link up with this MTU and a transmit queue of `queue_len` packets.
    pub fn bring_up(&self, link: u32, mtu: u32, queue_len: u32) -> io::Result<()> {
        let mut change = LinkMessage::default();
        change.header.index = link;
        (change.header.flags, change.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        change.attributes = vec![LinkAttribute::Mtu(mtu), LinkAttribute::TxQueueLen(queue_len)];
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
        let (mut entry, ip) = (AddressMessage::default(), address.addr());
        (entry.header.family, entry.header.index) = (ip.into(), link);
        (entry.header.prefix_len, entry.header.flags) =
            (address.prefix_len(), AddressHeaderFlags::Nodad);
        entry.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.transact(Message::NewAddress(entry), CREATE_FLAGS).map(drop)
    }

    /// Adds an on-link route to the main table. Fails rather than replace an existing route.
    pub fn add_route(&self, link: u32, to: IpNet) -> io::Result<()> {
        self.transact(Message::NewRoute(route(link, to)), CREATE_FLAGS).map(drop)
    }

    pub fn remove_route(&self, link: u32, to: IpNet) -> io::Result<()> {
        self.transact(Message::DelRoute(route(link, to)), NLM_F_ACK).map(drop)
    }
}

fn route(link: u32, to: IpNet) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header = RouteHeader {
        address_family: to.addr().into(),
        destination_prefix_length: to.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        scope: RouteScope::Link,
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    route.attributes =
        vec![RouteAttribute::Destination(to.addr().into()), RouteAttribute::Oif(link)];
    route
}
