//! Translates the configuration and the open rails into the transport's settings.

use senic_config::Config;
use senic_keymgr::{CipherLibrary, USAGE_LIMIT};
use senic_transport::{Group, Settings};
use senic_wire::RailId;

use crate::keys;
use crate::network::Network;

/// How many batches may be in the queue from one worker to another: 4 MiB, or 3 ms of a 10 Gb/s
/// rail.
const INTER_WORKER_BATCHES: usize = 64;

/// How many packets may wait for the control thread: 50 ms of a flood of 20,000 handshakes a
/// second.
const CONTROL_QUEUE_PACKETS: usize = 1024;

pub(super) fn transport_settings(
    config: &Config,
    network: &Network,
    workers: usize,
    cipher_library: CipherLibrary,
) -> Settings {
    // A configured group names its rails by their index in the configuration. Translate those to
    // the ids of open rails, and leave out the absent rails and their weights.
    let rail = |index: &RailId| network.id(&config.rails[index.0], config.port);
    let group = |group: &senic_config::Group| {
        let weight_if_open = |(&weight, index)| rail(index).map(|_| weight);
        let weights = group
            .weights
            .as_ref()
            .map(|all| all.iter().zip(&group.rails).filter_map(weight_if_open).collect());
        Group { name: group.name, rails: group.rails.iter().filter_map(rail).collect(), weights }
    };
    Settings {
        name: config.name,
        workers,
        rails: network.setups(),
        groups: config.groups.iter().map(group).collect(),
        peer_timeout: config.peer_timeout,
        rekey_interval: config.rekey_interval,
        key_limit: USAGE_LIMIT,
        batches: INTER_WORKER_BATCHES,
        control_queue_packets: CONTROL_QUEUE_PACKETS,
        ciphers: config.ciphers.clone(),
        cipher_library,
        own_digest: config.own_entry.as_ref().map_or(0, keys::digest),
    }
}
