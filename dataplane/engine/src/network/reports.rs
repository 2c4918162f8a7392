//! Describes the rails and the host's addresses, for the diagnosis.

use std::net::IpAddr;

use senic_ipc::cluster::RailReport;

use super::Network;
use super::follow::AbsentRail;
use super::rail::key_matches;

impl Network {
    /// Describes every configured rail, open or not.
    pub(crate) fn rail_reports(&self) -> Vec<RailReport> {
        let open = self.status().map(|(rail, ..)| RailReport {
            name: rail.name,
            addresses: rail.addresses,
            mtu: rail.mtu,
            speed_mbit_s: rail.speed_mbit_s,
            disabled: !rail.enabled,
            outage: (!rail.link_up).then(|| "has no link".into()),
            host_fault: rail.host_fault,
        });
        let mut reports = Vec::from_iter(open);
        for AbsentRail { entry, cause, .. } in &self.absent {
            // A rail whose address is wrong was probably meant for the interface on that subnet.
            let guess = entry.address.and_then(|ip| self.netlink.interface_on_subnet_of(ip));
            let guess = guess.filter(|name| reports.iter().all(|rail| rail.name != *name));
            let wanted = entry.address.map(|ip| format!(" with {ip}")).unwrap_or_default();
            reports.push(RailReport {
                name: entry.interface.clone().or(guess).unwrap_or_else(|| entry.to_string()),
                addresses: entry.address.into_iter().collect(),
                disabled: self.disabled.iter().any(|key| key_matches(key, entry)),
                outage: Some(format!("cannot be opened{wanted}: {cause}")),
                ..RailReport::default()
            });
        }
        reports
    }

    /// Whether the rail that [`name`](Self::name) calls so has a route to a peer's address.
    pub(crate) fn has_route(&self, rail: &str, to: IpAddr) -> bool {
        let mut routed = self.open_rails().filter(|(_, state)| state.next_hops.contains_key(&to));
        routed.any(|(id, _)| self.name(id) == rail)
    }

    /// The addresses of all of the host's interfaces.
    pub(crate) fn host_addresses(&self) -> Vec<IpAddr> {
        self.netlink.host_addresses().unwrap_or_default()
    }
}
