//! Explains why a driver refuses an XDP program, from the driver's own error message and from the
//! known requirements of common drivers.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::{fs, io};

use netlink_packet_core::{NLM_F_ACK, NetlinkMessage, NetlinkPayload, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkMessage, LinkXdp};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::{Queues, XdpFeatures};

/// The largest MTU that each driver takes with XDP, unless it has multi-buffer support.
const SINGLE_BUFFER_MTU: [(&str, usize); 8] = [
    ("virtio_net", 3506),
    ("mlx5_core", 3498),
    ("ena", 3498),
    ("ice", 3046),
    ("i40e", 3046),
    ("ixgbe", 3046),
    ("igb", 3046),
    ("gve", 2032),
];

/// The drivers that keep half of their queues for XDP's own sending.
const RESERVES_HALF_OF_QUEUES: [&str; 2] = ["ena", "gve"];

/// The drivers that have no XDP while SR-IOV is on.
const NO_XDP_WITH_SR_IOV: [&str; 1] = ["ixgbe"];

/// From `linux/if_link.h`.
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_FLAGS_DRV_MODE: u32 = 4;

/// From `linux/netlink.h`: the attribute that holds an error's text.
const NLMSGERR_ATTR_MSG: u16 = 1;
/// Bytes of the request's header, which an error reply echoes before its attributes.
const ECHOED_HEADER: usize = 16;

/// The settings of a NIC that decide whether its driver takes an XDP program.
#[derive(Clone, Debug, Default)]
pub struct XdpNic {
    pub driver: String,
    pub mtu: usize,
    /// The features that the driver advertises; `None` before Linux 6.3, which does not report
    /// them.
    pub features: Option<XdpFeatures>,
    /// The queue counts; `None` if they could not be read.
    pub queues: Option<Queues>,
    /// Whether large receive offload is on.
    pub has_lro: bool,
    /// How many SR-IOV virtual functions are enabled.
    pub virtual_functions: u32,
}

/// A setting that keeps a driver from taking an XDP program, and the command that changes it.
#[derive(Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// The problem, in words for the operator.
    pub cause: String,
    /// A shell command that removes the problem.
    pub fix: String,
}

impl XdpNic {
    pub fn read(interface: &str, link: &crate::Link) -> Self {
        let functions =
            fs::read_to_string(format!("/sys/class/net/{interface}/device/sriov_numvfs"));
        Self {
            driver: crate::driver(interface).unwrap_or("none".into()),
            mtu: link.mtu,
            features: crate::xdp_features(link.index).ok(),
            queues: crate::receive_queues(interface).ok(),
            has_lro: crate::has_lro(interface),
            virtual_functions: functions
                .ok()
                .and_then(|text| text.trim().parse().ok())
                .unwrap_or(0),
        }
    }

    /// How many receive queues the driver can have beside an XDP program.
    pub fn max_queues(&self) -> Option<u32> {
        let most = self.queues?.most;
        Some(if RESERVES_HALF_OF_QUEUES.contains(&&*self.driver) {
            (most / 2).max(1)
        } else {
            most
        })
    }

    /// Lists the settings that are known to prevent XDP on this NIC. `name` is the interface's
    /// name, already quoted for a shell.
    pub fn obstacles(&self, name: &str) -> Vec<Obstacle> {
        let mut found = Vec::new();
        let mut add = |cause: String, fix: String| found.push(Obstacle { cause, fix });
        if let Some(limit) = self.mtu_limit().filter(|&limit| self.mtu > limit) {
            add(
                "its driver has no XDP for jumbo frames".into(),
                format!("ip link set dev {name} mtu {limit}"),
            );
        }
        if self.has_lro {
            add(
                "LRO is on, which drivers refuse with XDP".into(),
                format!("ethtool -K {name} lro off"),
            );
        }
        if self.virtual_functions > 0 && NO_XDP_WITH_SR_IOV.contains(&&*self.driver) {
            add(
                "its driver has no XDP while SR-IOV is on".into(),
                format!("echo 0 > /sys/class/net/{name}/device/sriov_numvfs"),
            );
        }
        if let Some((Queues { used, kind, .. }, most)) = self.queues.zip(self.max_queues())
            && used > most
        {
            add(
                format!("XDP works with {most} queues, and {used} are in use"),
                format!("ethtool -L {name} {kind} {most}"),
            );
        }
        found
    }

    /// The largest MTU at which the driver accepts XDP; `None` if no limit is known.
    fn mtu_limit(&self) -> Option<usize> {
        let known = SINGLE_BUFFER_MTU.iter().find(|(driver, _)| *driver == self.driver);
        let known = known.map(|&(_, mtu)| mtu);
        match self.features {
            Some(XdpFeatures { native: true, multi_buffer: false, .. }) => known.or(Some(1500)),
            Some(_) => None,
            None => known,
        }
    }
}

/// The kernel's error message for refusing to attach the program to the link, if it gives one.
///
/// Attaching by `bpf_link` fails with an error number alone, so this tries again by netlink, whose
/// errors carry text. If that attempt succeeds, the program is detached at once.
pub fn xdp_refusal(link: u32, program: BorrowedFd, native: bool) -> io::Result<Option<String>> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind_auto()?;
    socket.set_ext_ack(true)?;
    socket.set_cap_ack(true)?;
    let mode = if native { XDP_FLAGS_DRV_MODE } else { 0 };
    let Some(details) =
        set_xdp(&socket, link, program.as_raw_fd(), mode | XDP_FLAGS_UPDATE_IF_NOEXIST)?
    else {
        return set_xdp(&socket, link, -1, mode).map(|_| None);
    };
    let mut attributes =
        NlasIterator::new(details.get(ECHOED_HEADER..).unwrap_or_default()).map_while(Result::ok);
    let text = attributes.find(|attribute| attribute.kind() == NLMSGERR_ATTR_MSG);
    Ok(text.map(|text| String::from_utf8_lossy(text.value()).trim_end_matches(['\0', '.']).into()))
}

/// Attaches a program by netlink, or detaches one if `program` is -1. Returns `None` on success,
/// and otherwise the bytes that follow the error number in the kernel's reply.
fn set_xdp(socket: &Socket, link: u32, program: RawFd, flags: u32) -> io::Result<Option<Vec<u8>>> {
    let mut change = LinkMessage::default();
    change.header.index = link;
    change.attributes.push(LinkAttribute::Xdp(vec![LinkXdp::Fd(program), LinkXdp::Flags(flags)]));
    socket.send(&crate::netlink::serialize_request(Message::SetLink(change), NLM_F_ACK), 0)?;
    let reply = NetlinkMessage::<Message>::deserialize(&socket.recv_from_full()?.0);
    match reply.map_err(io::Error::other)?.payload {
        NetlinkPayload::Error(error) => Ok(error.code.map(|_| error.header)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixes(nic: &XdpNic) -> Vec<String> {
        nic.obstacles("eth1").into_iter().map(|obstacle| obstacle.fix).collect()
    }

    #[test]
    fn each_obstacle_is_reported_only_where_it_applies() {
        let queues = Some(Queues { used: 8, most: 8, transmit: 8, kind: "combined" });
        let plain = XdpNic { driver: "ixgbe".into(), mtu: 1500, queues, ..XdpNic::default() };
        assert_eq!(fixes(&plain), [""; 0]);
        let blocked = XdpNic { mtu: 9000, has_lro: true, virtual_functions: 2, ..plain };
        assert_eq!(
            fixes(&blocked),
            [
                "ip link set dev eth1 mtu 3046",
                "ethtool -K eth1 lro off",
                "echo 0 > /sys/class/net/eth1/device/sriov_numvfs"
            ]
        );
        let features = Some(XdpFeatures { native: true, zero_copy: true, multi_buffer: true });
        assert_eq!(
            fixes(&XdpNic { driver: "ice".into(), features, has_lro: false, ..blocked }),
            [""; 0]
        );
    }
}
