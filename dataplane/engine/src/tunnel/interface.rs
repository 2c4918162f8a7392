//! The control thread's part of the tunnel: the TUN interface, its addresses and its routes.
//!
//! They outlive the daemon, so that no packet for the tunnel leaves in plain text while it is down. A
//! new daemon takes them over, and `senicctl tunnel remove` takes them away.

use std::collections::{BTreeSet, HashSet};
use std::io;

use ipnet::IpNet;
use senic_config::{Config, Tunnel};
use senic_host::{Link, Netlink, TunQueue, TunnelLink, TunnelRoute};
use tracing::{error, info, warn};

use crate::with_context;

/// The interface's `txqueuelen`: how many packets may wait in each of the kernel's queues for a
/// worker that is busy or descheduled.
const TX_QUEUE_LEN: u32 = 500;

const NAME_IN_USE: &str = "it exists already; give [tunnel] another `interface`";

/// The TUN interface, as it is configured through netlink.
pub(crate) struct Interface {
    netlink: Netlink,
    settings: Tunnel,
    /// How many queues the interface has, one for each worker.
    queues: usize,
    /// Duplicates of the workers' queues, for the next daemon.
    pub(crate) open_queues: Vec<TunQueue>,
    /// The kernel's interface index.
    index: u32,
    /// The prefixes that the kernel should route to the interface.
    prefixes: HashSet<IpNet>,
    /// The interface has gone and could not be made again, and that has been logged.
    is_missing: bool,
}

impl Interface {
    /// Makes the interface or takes it over, with its addresses and routes, and returns a queue for
    /// each worker. `inherited` has the name and the queues of a running daemon's interface.
    pub(crate) fn open(
        settings: &Tunnel,
        config: &Config,
        queues: usize,
        inherited: Option<(String, Vec<TunQueue>)>,
    ) -> io::Result<(Self, Vec<TunQueue>)> {
        let (old_name, old_queues) = inherited.unwrap_or_default();
        let open = || {
            let mut interface = Self {
                netlink: Netlink::new()?,
                settings: settings.clone(),
                queues,
                open_queues: Vec::new(),
                index: 0,
                prefixes: prefixes(config),
                is_missing: false,
            };
            let predecessors = interface.delete_predecessors(&old_name)?;
            let is_same =
                old_name == settings.interface && interface.netlink.link(&old_name).is_ok();
            let queues = interface.attach(if is_same { old_queues } else { Vec::new() })?;
            interface.add_routes(&interface.prefixes)?;
            let wanted = HashSet::<_>::from_iter(interface.routes(&interface.prefixes));
            for route in interface.netlink.tunnel_routes()? {
                let is_ours = route.belongs_to(interface.index, &settings.interface)
                    || predecessors.iter().any(|old| route.belongs_to(old.index, &old.name));
                if is_ours && !wanted.contains(&route) {
                    interface.netlink.remove_route(route)?;
                }
            }
            Ok((interface, queues))
        };
        open().map_err(|error| with_context(format_args!("tunnel {}", settings.interface), error))
    }

    /// Checks, without changing anything, that the tunnel can take this name.
    pub(crate) fn check_name_is_free(name: &str) -> io::Result<()> {
        let netlink = Netlink::new()?;
        let is_free = netlink.link(name).is_err() || is_left(&netlink, name)?;
        is_free
            .then_some(())
            .ok_or_else(|| io::Error::other(format!("tunnel {name}: {NAME_IN_USE}")))
    }

    /// Deletes and returns the unused tunnels that hold one of this tunnel's addresses under another
    /// name, as they would attract its packets. Their `unreachable` routes stay for now. The
    /// tunnel named `handed_over` counts as unused.
    fn delete_predecessors(&self, handed_over: &str) -> io::Result<Vec<TunnelLink>> {
        let Tunnel { interface: name, addresses, .. } = &self.settings;
        let is_ours = |old: &IpNet| addresses.iter().any(|own| own.addr() == old.addr());
        let mut deleted = Vec::new();
        for link in self.netlink.tunnel_links()? {
            let is_left = (!link.is_in_use || link.name == handed_over) && link.name != *name;
            if is_left && self.netlink.subnets(link.index)?.iter().any(is_ours) {
                info!("tunnel {name}: it replaces {}", link.name);
                self.netlink.delete_link(link.index)?;
                deleted.push(link);
            }
        }
        Ok(deleted)
    }

    /// Opens the queues of a new interface, or of one that an earlier daemon has left, and gives it
    /// the configured addresses and no others. The `inherited` queues are open already.
    fn attach(&mut self, inherited: Vec<TunQueue>) -> io::Result<Vec<TunQueue>> {
        let Self { netlink, settings: Tunnel { interface: name, addresses, mtu }, .. } = &*self;
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::ResourceBusy => io::Error::other(NAME_IN_USE),
            io::ErrorKind::PermissionDenied => {
                io::Error::other("it needs root or CAP_NET_ADMIN; without those, remove [tunnel]")
            }
            _ => with_context("/dev/net/tun", error),
        };
        let is_inherited = !inherited.is_empty();
        let must_be_new = !is_inherited && !is_left(netlink, name)?;
        let mut queues = inherited;
        queues.truncate(self.queues);
        let more = senic_host::open_tun(name, self.queues - queues.len(), must_be_new);
        queues.extend(more.map_err(explain)?);
        let Link { index, tun_queues, .. } = netlink.link(name)?;
        // Any user can open a new interface in the moment before it has an owner.
        if !is_inherited && tun_queues as usize != 2 * queues.len() {
            return Err(io::Error::other("another program has opened it too"));
        }
        // A TUN interface never pushes back, so a queueing discipline would only cost time.
        let _ = netlink.remove_queueing(index);
        netlink.bring_up_tunnel(index, *mtu, TX_QUEUE_LEN)?;
        queues.iter().take(1).try_for_each(TunQueue::make_persistent)?;
        for old in netlink.subnets(index)?.into_iter().filter(|old| !addresses.contains(old)) {
            // Removing a primary address may have removed this one too.
            let _ = netlink.remove_address(index, old);
        }
        for &address in addresses {
            unless_present(netlink.add_address(index, address))
                .map_err(|error| with_context(address, error))?;
        }
        info!("tunnel {name}: {addresses:?}, MTU {mtu}");
        self.index = index;
        self.open_queues = queues.iter().map(TunQueue::try_clone).collect::<io::Result<_>>()?;
        Ok(queues)
    }

    /// The two routes of each prefix: the one that refuses its packets, and the one into the tunnel.
    fn routes<'a>(
        &self,
        prefixes: impl IntoIterator<Item = &'a IpNet>,
    ) -> impl Iterator<Item = TunnelRoute> {
        let (link, metric) = (self.index, TunnelRoute::metric_of(&self.settings.interface));
        let both =
            move |&to| [TunnelRoute::Unreachable { to, metric }, TunnelRoute::Through { to, link }];
        prefixes.into_iter().flat_map(both)
    }

    /// Adds the routes of these prefixes. Fails if a prefix cannot get its `unreachable` route.
    fn add_routes<'a>(&self, prefixes: impl IntoIterator<Item = &'a IpNet>) -> io::Result<()> {
        let is_own = |to| self.settings.addresses.iter().any(|own| own.trunc() == to);
        self.routes(prefixes).try_for_each(|route| match (route, self.netlink.add_route(route)) {
            // A kernel without IPv6 sends no packet to such a prefix.
            (TunnelRoute::Unreachable { to: IpNet::V6(_), .. }, Err(error))
                if error.kind() == io::ErrorKind::Unsupported =>
            {
                Ok(())
            }
            (TunnelRoute::Unreachable { to, .. }, added) => unless_present(added)
                .map_err(|error| with_context(format_args!("route to {to}"), error)),
            // The kernel has made the route to an address's own subnet, or an earlier daemon has.
            (TunnelRoute::Through { to, link }, Err(error))
                if !is_own(to) && !self.netlink.routes_through(link, to) =>
            {
                warn!("tunnel: cannot add a route to {to}: {error}");
                Ok(())
            }
            _ => Ok(()),
        })
    }

    /// Makes the kernel's routes to the interface match the peers' `tunnel_ips`.
    pub(crate) fn configure(&mut self, config: &Config) {
        let wanted = prefixes(config);
        self.add_routes(wanted.difference(&self.prefixes))
            .unwrap_or_else(|error| error!("tunnel: {error}"));
        self.routes(self.prefixes.difference(&wanted))
            .for_each(|route| _ = self.netlink.remove_route(route));
        self.prefixes = wanted;
    }

    /// Restores whatever is missing of the interface, its addresses and its routes. If the interface
    /// had to be made again, returns its new queues.
    pub(crate) fn repair(&mut self) -> Option<Vec<TunQueue>> {
        let name = self.settings.interface.clone();
        let mut queues = None;
        if !self.netlink.link(&name).is_ok_and(|link| link.index == self.index) {
            if !self.is_missing {
                warn!("tunnel {name}: it was deleted or renamed, and is being made again");
                let _ = self.netlink.delete_link(self.index);
            }
            let attached = self.attach(Vec::new());
            if let (Err(error), false) = (&attached, self.is_missing) {
                error!("tunnel {name}: {error}");
            }
            (self.is_missing, queues) = (attached.is_err(), attached.ok());
        }
        self.settings
            .addresses
            .iter()
            .for_each(|&address| _ = self.netlink.add_address(self.index, address));
        self.routes(&self.prefixes).for_each(|route| _ = self.netlink.add_route(route));
        queues
    }
}

/// Whether an earlier daemon has left a tunnel of this name, which nothing has open.
fn is_left(netlink: &Netlink, name: &str) -> io::Result<bool> {
    Ok(netlink.tunnel_links()?.iter().any(|link| link.name == name && !link.is_in_use))
}

/// The prefixes to route into the tunnel: its own subnets, and the peers' `tunnel_ips` outside those.
fn prefixes(config: &Config) -> HashSet<IpNet> {
    let rail_addresses: BTreeSet<_> =
        config.peers.iter().flat_map(|peer| &peer.addresses).map(|address| address.ip()).collect();
    // A prefix that holds a peer's rail address gets no route, since that would divert or refuse the
    // rail's packets.
    let may_route = |net: &IpNet| {
        net.prefix_len() > 0
            && rail_addresses.range(net.network()..=net.broadcast()).next().is_none()
    };
    let own = config.tunnel.iter().flat_map(|tunnel| &tunnel.addresses).map(IpNet::trunc);
    let own = Vec::from_iter(own.filter(may_route));
    let theirs = config.peers.iter().flat_map(|peer| &peer.tunnel_ips).map(|prefix| prefix.net());
    let outside = theirs.filter(|net| may_route(net) && !own.iter().any(|own| own.contains(net)));
    outside.chain(own.iter().copied()).collect()
}

/// Treats an attempt to add what is there already as a success.
fn unless_present(added: io::Result<()>) -> io::Result<()> {
    added.or_else(
        |error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) },
    )
}
