//! Sets up an interface that senic has made.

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

const NEW: u16 = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;

impl Netlink {
    /// `queue` is in packets.
    pub fn bring_up(&self, link: u32, mtu: u32, queue: u32) -> io::Result<()> {
        let mut change = LinkMessage::default();
        change.header.index = link;
        (change.header.flags, change.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        change.attributes = vec![LinkAttribute::Mtu(mtu), LinkAttribute::TxQueueLen(queue)];
        self.ask(Message::SetLink(change), NLM_F_ACK).map(drop)
    }

    pub fn remove_queueing(&self, link: u32) -> io::Result<()> {
        let mut discipline = TcMessage::with_index(link.cast_signed());
        discipline.header.parent = TcHandle::ROOT;
        discipline.attributes.push(TcAttribute::Kind("noqueue".into()));
        self.ask(Message::NewQueueDiscipline(discipline), NEW).map(drop)
    }

    pub fn add_address(&self, link: u32, address: IpNet) -> io::Result<()> {
        let (mut entry, ip) = (AddressMessage::default(), address.addr());
        (entry.header.family, entry.header.index) = (ip.into(), link);
        (entry.header.prefix_len, entry.header.flags) =
            (address.prefix_len(), AddressHeaderFlags::Nodad);
        entry.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.ask(Message::NewAddress(entry), NEW).map(drop)
    }

    /// Never replaces another.
    pub fn add_route(&self, link: u32, to: IpNet) -> io::Result<()> {
        self.ask(Message::NewRoute(route(link, to)), NEW).map(drop)
    }

    pub fn remove_route(&self, link: u32, to: IpNet) -> io::Result<()> {
        self.ask(Message::DelRoute(route(link, to)), NLM_F_ACK).map(drop)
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
