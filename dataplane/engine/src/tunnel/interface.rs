//! The control thread's part of the tunnel: the TUN interface, its addresses and its routes.

use std::collections::{BTreeSet, HashSet};
use std::io;

use ipnet::IpNet;
use senic_config::Config;
use senic_host::Netlink;
use senic_host::TunQueue;
use tracing::{error, info, warn};

use crate::with_context;

/// The interface's `txqueuelen`: how many packets may wait in each of the kernel's queues for a
/// worker that is busy or descheduled.
const TX_QUEUE_LEN: u32 = 500;

/// The TUN interface, as it is configured through netlink.
pub(crate) struct Interface {
    netlink: Netlink,
    /// The kernel's interface index.
    index: u32,
    /// The prefixes that the kernel should route to the interface.
    routes: HashSet<IpNet>,
    /// The interface has been found deleted or renamed, and that has been logged.
    is_deleted: bool,
}

impl Interface {
    /// Makes the interface, with one queue for each worker. Call [`configure`](Self::configure)
    /// next, to add the routes.
    pub(crate) fn open(
        tunnel: &senic_config::Tunnel,
        workers: usize,
    ) -> io::Result<(Self, Vec<TunQueue>)> {
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::ResourceBusy => {
                io::Error::other("it exists already; give [tunnel] another `interface`")
            }
            io::ErrorKind::PermissionDenied => {
                io::Error::other("it needs root or CAP_NET_ADMIN; without those, remove [tunnel]")
            }
            _ => with_context("/dev/net/tun", error),
        };
        let open = || {
            let queues = senic_host::open_tun(&tunnel.interface, workers).map_err(explain)?;
            let netlink = Netlink::new()?;
            let index = netlink.link(&tunnel.interface)?.index;
            // A TUN interface never pushes back, so a queueing discipline would only cost time.
            let _ = netlink.remove_queueing(index);
            netlink.bring_up(index, tunnel.mtu, TX_QUEUE_LEN)?;
            tunnel.addresses.iter().try_for_each(|&address| {
                netlink.add_address(index, address).map_err(|error| with_context(address, error))
            })?;
            Ok((queues, Self { netlink, index, routes: HashSet::new(), is_deleted: false }))
        };
        let (queues, interface) = open()
            .map_err(|error| with_context(format_args!("tunnel {}", tunnel.interface), error))?;
        info!("tunnel {}: {:?}, MTU {}", tunnel.interface, tunnel.addresses, tunnel.mtu);
        Ok((interface, queues))
    }

    /// Makes the kernel's routes to the interface match the peers' `tunnel_ips`.
    pub(crate) fn configure(&mut self, config: &Config) {
        let own = config.tunnel.iter().flat_map(|tunnel| &tunnel.addresses);
        let rail_addresses: BTreeSet<_> = config
            .peers
            .iter()
            .flat_map(|peer| &peer.addresses)
            .map(|address| address.ip())
            .collect();
        // The interface's own subnets have routes already. A prefix that holds a peer's rail
        // address gets none, since that would divert the rail's packets into the tunnel.
        let needs_route = |net: &IpNet| {
            !own.clone().any(|own| own.contains(net))
                && rail_addresses.range(net.network()..=net.broadcast()).next().is_none()
        };
        let prefixes =
            config.peers.iter().flat_map(|peer| &peer.tunnel_ips).map(|prefix| prefix.net());
        let wanted: HashSet<_> =
            prefixes.filter(|net| net.prefix_len() > 0).filter(needs_route).collect();
        for &net in self.routes.difference(&wanted) {
            let _ = self.netlink.remove_route(self.index, net);
        }
        for &net in wanted.difference(&self.routes) {
            self.netlink
                .add_route(self.index, net)
                .unwrap_or_else(|error| warn!("tunnel: cannot add a route to {net}: {error}"));
        }
        self.routes = wanted;
    }

    /// Restores the addresses and routes, which the kernel drops when the interface is taken down.
    pub(crate) fn repair(&mut self, tunnel: &senic_config::Tunnel) {
        match self.netlink.link(&tunnel.interface) {
            Ok(link) if link.index == self.index => {
                tunnel
                    .addresses
                    .iter()
                    .for_each(|&address| _ = self.netlink.add_address(self.index, address));
                self.routes.iter().for_each(|&net| _ = self.netlink.add_route(self.index, net));
            }
            _ if std::mem::replace(&mut self.is_deleted, true) => {}
            _ => error!("tunnel {}: it was deleted or renamed; restart senicd", tunnel.interface),
        }
    }
}
