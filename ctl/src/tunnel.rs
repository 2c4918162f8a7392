//! `senicctl tunnel`: removes what a daemon's tunnel leaves in the kernel. It needs no daemon.

use anyhow::{Context, bail};
use senic_host::{Netlink, TunnelLink, TunnelRoute};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Take away a stopped daemon's tunnel interface and routes; packets for the tunnel's addresses
    /// then follow the host's other routes, unencrypted
    Remove,
}

pub(crate) fn run(Command::Remove: &Command) -> anyhow::Result<()> {
    let netlink = Netlink::new()?;
    let (in_use, unused): (Vec<_>, _) =
        netlink.tunnel_links()?.into_iter().partition(|link| link.is_in_use);
    let is_in_use =
        |route: &TunnelRoute| in_use.iter().any(|link| route.belongs_to(link.index, &link.name));
    let remove = || {
        unused.iter().try_for_each(|link| netlink.delete_link(link.index))?;
        let mut routes = netlink.tunnel_routes()?.into_iter().filter(|route| !is_in_use(route));
        routes.try_for_each(|route| netlink.remove_route(route))
    };
    remove().context("cannot remove the tunnel, which takes root or CAP_NET_ADMIN")?;
    if let Some(TunnelLink { name, .. }) = in_use.first() {
        bail!("tunnel {name}: senicd is using it; stop senicd first");
    }
    Ok(())
}
