//! Queries and configures the Linux host: interfaces, routes, NIC drivers, cores, capabilities and
//! thread priorities. Network calls apply to the network namespace of the calling thread.

mod boost;
mod boost_guard;
mod cores;
mod descriptors;
mod ethtool;
mod features;
mod memory;
mod monitor;
mod napi;
mod netlink;
mod privilege;
mod process;
mod routes;
mod sysctl;
mod tun;
mod tunnel;
mod xdp;

pub use boost::{Boost, set_short_slice};
pub use boost_guard::{BoostGuard, BoostRecord};
pub use cores::{allowed_cores, cores_near};
pub use descriptors::raise_descriptor_limit;
pub use ethtool::{
    Queues, driver, has_lro, hashes_udp_ports, link_speed, receive_queues, receive_ring,
};
pub use features::{XdpFeatures, xdp_features};
pub use memory::{huge_page_size, lift_memlock_limit};
pub use monitor::Monitor;
pub use napi::NapiThreads;
pub use netlink::{Address, Link, Mac, Neighbour, Netlink};
pub use privilege::{Capabilities, keep_capabilities};
pub use process::{Process, Thread};
pub use sysctl::{has_strict_arp, has_strict_rp_filter, read_sysctl};
pub use tun::{TunQueue, open_tun};
pub use tunnel::{TunnelLink, TunnelRoute};
pub use xdp::{Obstacle, XdpNic, xdp_refusal};
