//! Sets an `xdp` rail up, says why that failed, and keeps the part that the control thread needs.

use std::io;

use senic_config::XdpOptions;
use senic_ebpf::{Attachment, MAX_QUEUES, Program};
use senic_host::NapiThreads;
use senic_wire::RailId;

use super::XdpRail;
use super::sockets::Sockets;
use crate::{HopFeed, Site, UdpRail};

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("it is a bond, whose members' packets reach no AF_XDP socket; make each member a rail")]
    Bond,
    #[error(
        "its driver refuses XDP, as some do when over half of their queues are in use; halve them with `ethtool -L`"
    )]
    Refused,
    #[error("it has over {MAX_QUEUES} receive queues; lower them with `ethtool -L`")]
    TooManyQueues,
    #[error("it has fewer receive queues ({0}) than workers; raise them with `ethtool -L`")]
    TooFewQueues(u32),
    #[error("too few huge pages are free; raise `sysctl vm.nr_hugepages`")]
    HugePages,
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

pub struct XdpSetup<'a> {
    pub id: RailId,
    pub site: &'a Site,
    pub options: XdpOptions,
    /// Those of its workers, if they are pinned.
    pub cores: &'a [usize],
    /// A driver that lacks XDP is a failure. Otherwise the kernel stands in for it.
    pub native: bool,
}

/// The XDP program stays attached for as long as this lives.
pub struct XdpControl {
    pub zero_copy: bool,
    pub hops: HopFeed,
    _threads: Option<NapiThreads>,
    _attachment: Attachment,
}

impl XdpRail {
    /// Takes each worker's kernel socket out of `kernel`, unless it fails.
    pub fn open(
        setup: &XdpSetup,
        program: io::Result<&mut Program>,
        kernel: &mut Vec<UdpRail>,
    ) -> Result<(Vec<Self>, XdpControl), XdpError> {
        let XdpSetup { id, site, options, .. } = *setup;
        let queues = count_queues(site)?;
        let program = program.map_err(explain("load the XDP program"))?;
        let _attachment = attach(program, setup)?;
        let open = |shard| {
            let own = Vec::from_iter((0..queues).skip(shard).step_by(site.shards));
            let sockets = open_sockets(site, &own, options)?;
            for (&queue, socket) in own.iter().zip(sockets.descriptors()) {
                let added = program.add_socket(id, queue as usize, socket);
                added.map_err(explain("register an AF_XDP socket"))?;
            }
            Ok(sockets)
        };
        let sockets = (0..site.shards).map(open).collect::<Result<Vec<_>, _>>()?;
        let threads = || {
            let threads = NapiThreads::start(&site.interface, &site.link)?;
            threads.pin(setup.cores).map(|()| threads)
        };
        let _threads = options.threaded_napi.then(threads).transpose();
        let _threads = _threads.map_err(|error| XdpError::Other("start NAPI threads", error))?;
        program
            .add_rail(id, site.link.index, &site.addresses, site.ports())
            .map_err(explain("register the rail"))?;

        let (zero_copy, mut hops) = (sockets.iter().all(Sockets::is_zero_copy), HopFeed::default());
        let rail = |(shard, (sockets, kernel))| Self {
            sockets,
            kernel,
            envelopes: hops.subscribe(&site.shard(shard)),
        };
        let rails = sockets.into_iter().zip(kernel.drain(..)).enumerate().map(rail).collect();
        Ok((rails, XdpControl { zero_copy, hops, _threads, _attachment }))
    }
}

fn count_queues(site: &Site) -> Result<u32, XdpError> {
    site.link.mac.ok_or(XdpError::NotEthernet)?;
    if site.link.is_bond {
        return Err(XdpError::Bond);
    }
    match senic_host::receive_queues(&site.interface).map_err(explain("count its queues"))?.used {
        queues if queues as usize > MAX_QUEUES => Err(XdpError::TooManyQueues),
        queues if (queues as usize) < site.shards => Err(XdpError::TooFewQueues(queues)),
        queues => Ok(queues),
    }
}

fn attach(program: &mut Program, setup: &XdpSetup) -> Result<Attachment, XdpError> {
    program.attach(setup.site.link.index, setup.native).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => XdpError::Occupied,
            Some(libc::EOPNOTSUPP | libc::ERANGE) => XdpError::Unsupported,
            Some(libc::EINVAL) => XdpError::Refused,
            _ => explain("attach the XDP program")(error),
        }
    })
}

fn open_sockets(site: &Site, queues: &[u32], options: XdpOptions) -> Result<Sockets, XdpError> {
    Sockets::open(site, queues, options).map_err(|error| match error.raw_os_error() {
        Some(libc::ENOBUFS) => XdpError::LockedMemory,
        Some(libc::ENOMEM) if options.huge_pages => XdpError::HugePages,
        Some(libc::EBUSY) => XdpError::QueueBusy,
        _ => explain("open an AF_XDP socket")(error),
    })
}

fn explain(step: &'static str) -> impl Fn(io::Error) -> XdpError {
    move |error| match error.raw_os_error() {
        Some(libc::EPERM) => XdpError::Privilege,
        _ => XdpError::Other(step, error),
    }
}
