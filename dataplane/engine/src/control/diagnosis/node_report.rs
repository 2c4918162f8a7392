//! Sums up what is wrong as this node sees it, for `senicctl cluster status` on any node.

use senic_ipc::cluster::{BadPath, MAX_REPORTED, NodeReport, Symptom};
use senic_ipc::status::List;
use senic_transport::Instant;

use super::{Listed, Marks};
use crate::control::node::Node;
use crate::control::report;

pub(in crate::control) fn node_report(node: &Node, now: Instant) -> NodeReport {
    let (membership, setups) = (&node.config.membership, node.network.setups());
    let mut report = NodeReport {
        list: membership.list.as_ref().and_then(|list| List::of(list.id())),
        rails: node.network.rail_reports(),
        mistakes: super::mistakes(node),
        blocked: membership.blocked.iter().take(MAX_REPORTED).map(ToString::to_string).collect(),
        ..NodeReport::default()
    };
    for entry in &node.config.peers {
        let Some(peer) = node.peers.id(entry.name) else { continue };
        let Some(view) = node.control.peer(peer) else { continue };
        if view.peer_list_differs && report.differing_peers.len() < MAX_REPORTED {
            report.differing_peers.push(entry.name.to_string());
        }
        if !report::is_up(&view) {
            if report.down_peers.len() < MAX_REPORTED {
                report.down_peers.push((entry.name.into(), report::unreachable_cause(node, &view)));
            }
            continue;
        }
        let bad_path = |Listed { rail, address, path, trouble, is_missing }: Listed| {
            let symptom = match path.filter(|_| trouble.is_none()) {
                None => Symptom::Down,
                Some(path) => match node.diagnosis.marks(now, peer, path) {
                    Marks { lossy: true, .. } => Symptom::Lossy,
                    _ if path.stats.packet_size()
                        < setups[path.route.rail.0].max_packet(address) =>
                    {
                        Symptom::SmallPackets
                    }
                    Marks { slow: true, .. } => Symptom::Slow,
                    _ => return None,
                },
            };
            Some(BadPath {
                peer: entry.name.into(),
                rail,
                address: address.ip(),
                symptom,
                is_missing,
            })
        };
        let listed = super::list_paths(node, &report.rails, (peer, entry), &view);
        let room = MAX_REPORTED - report.bad_paths.len();
        report.bad_paths.extend(listed.into_iter().filter_map(bad_path).take(room));
    }
    report
}
