//! Sets an `xdp` rail up, says why that failed, and keeps the part that the control thread needs.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use senic_ebpf::{Attachment, MAX_QUEUES, Program};
use senic_host::Mac;
use senic_wire::RailId;

use super::sockets::Sockets;
use super::{Hops, XdpRail};
use crate::{Site, UdpRail};

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("it has over {MAX_QUEUES} receive queues; lower them with `ethtool -L`")]
    TooManyQueues,
    #[error("AF_XDP needs root, or CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF and CAP_PERFMON")]
    Privilege,
    #[error("another XDP program is attached, which `ip link show` names; remove it")]
    Occupied,
    #[error("its driver has no XDP at this MTU")]
    Unsupported,
    #[error("packet memory is over the limit on locked memory; raise `ulimit -l`")]
    LockedMemory,
    #[error("another AF_XDP socket holds one of its queues")]
    QueueBusy,
    #[error("cannot {0}: {1}")]
    Other(&'static str, io::Error),
}

/// The XDP program stays attached for as long as this lives.
pub struct XdpControl {
    _attachment: Attachment,
    pub zero_copy: bool,
    new_hops: Arc<SegQueue<Hops>>,
}

impl XdpControl {
    /// Replaces the rail's Ethernet address, and that of the next hop for each peer address. The
    /// rail takes them at its next receive.
    pub fn set_hops(&self, own: Mac, next: impl IntoIterator<Item = (IpAddr, Mac)>) {
        self.new_hops.push(Hops { own, next: next.into_iter().collect() });
    }
}

impl XdpRail {
    /// Takes over the rail's kernel socket, or gives it back with the reason. With `native`, a
    /// driver that lacks XDP is such a reason.
    pub fn open(
        id: RailId,
        site: &Site,
        program: Result<&mut Program, io::Error>,
        native: bool,
        kernel: UdpRail,
    ) -> Result<(Box<Self>, XdpControl), (XdpError, Box<UdpRail>)> {
        let (own, sockets, _attachment) = match set_up(id, site, program, native) {
            Ok(parts) => parts,
            Err(error) => return Err((error, kernel.into())),
        };
        let control =
            XdpControl { _attachment, zero_copy: sockets.is_zero_copy(), new_hops: Arc::default() };
        let rail = Self {
            sockets,
            kernel,
            addresses: site.addresses.iter().map(|&ip| SocketAddr::new(ip, site.port)).collect(),
            hops: Hops { own, next: Default::default() },
            new_hops: control.new_hops.clone(),
            headers: None,
        };
        Ok((Box::new(rail), control))
    }
}

fn set_up(
    id: RailId,
    site: &Site,
    program: Result<&mut Program, io::Error>,
    native: bool,
) -> Result<(Mac, Sockets, Attachment), XdpError> {
    let mac = site.link.mac.ok_or(XdpError::NotEthernet)?;
    let queues =
        senic_host::receive_queues(&site.interface).map_err(explain("count its queues"))?;
    if queues as usize > MAX_QUEUES {
        return Err(XdpError::TooManyQueues);
    }
    let program = program.map_err(explain("load the XDP program"))?;
    let attachment =
        program.attach(site.link.index, native).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => XdpError::Occupied,
            Some(libc::EOPNOTSUPP | libc::ERANGE) => XdpError::Unsupported,
            _ => explain("attach the XDP program")(error),
        })?;
    let sockets =
        Sockets::open(&site.interface, queues, site.link.mtu).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::ENOBUFS) => XdpError::LockedMemory,
                Some(libc::EBUSY) => XdpError::QueueBusy,
                _ => explain("open an AF_XDP socket")(error),
            }
        })?;
    for (queue, socket) in sockets.descriptors().enumerate() {
        program.add_socket(id, queue, socket).map_err(explain("register an AF_XDP socket"))?;
    }
    program
        .add_rail(id, site.link.index, &site.addresses, site.port)
        .map_err(explain("register the rail"))?;
    Ok((mac, sockets, attachment))
}

fn explain(step: &'static str) -> impl Fn(io::Error) -> XdpError {
    move |error| match error.raw_os_error() {
        Some(libc::EPERM) => XdpError::Privilege,
        _ => XdpError::Other(step, error),
    }
}
