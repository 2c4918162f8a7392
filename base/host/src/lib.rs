//! What senic asks the host. Every call is about the network namespace of the calling thread.

mod boost;
mod cores;
mod ethtool;
mod features;
mod monitor;
mod napi;
mod netlink;
mod privilege;
mod process;
mod setup;
mod tun;

pub use boost::{Boost, set_short_slice};
pub use cores::{allowed_cores, cores_near};
pub use ethtool::{Queues, driver, link_speed, receive_queues};
pub use features::{XdpFeatures, xdp_features};
pub use monitor::Monitor;
pub use napi::NapiThreads;
pub use netlink::{Link, Mac, Neighbour, Netlink};
pub use privilege::{Capabilities, keep_capabilities};
pub use process::{Process, Thread};
pub use tun::{TunQueue, open_tun};
