//! Which capabilities the daemon's threads keep once the rails are open.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use senic_config::{Config, FIRST_UNPRIVILEGED_PORT};
use senic_host::Capabilities;

use crate::filter::Filter;

/// The capabilities that the control thread keeps. That thread resolves neighbours, opens more
/// rails, pins NAPI threads, and reads and saves files.
pub(crate) fn for_control(config: &Config, filter: &Filter) -> Capabilities {
    let Config { file, key_file, secret_files, peer_file, filter_file, membership, port, .. } =
        config;
    let mut kept = Capabilities::NET_ADMIN | Capabilities::NET_RAW | Capabilities::IPC_LOCK;
    kept.set(Capabilities::NET_BIND_SERVICE, *port < FIRST_UNPRIVILEGED_PORT);
    kept.set(Capabilities::SYS_NICE, config.rails.iter().any(|rail| rail.xdp.threaded_napi));
    kept.set(Capabilities::BPF, filter.needs_bpf_capability());
    let files = [file, filter_file, &membership.cluster_file, &membership.member_file];
    let mut files = files.into_iter().chain(key_file).chain(peer_file).chain(secret_files);
    if files.any(|file| has_other_owner(file)) {
        kept |= Capabilities::DAC_OVERRIDE | Capabilities::CHOWN | Capabilities::FOWNER;
    }
    kept | for_main(config)
}

/// The capabilities that the main thread keeps, to remove the control socket when the daemon stops.
pub(crate) fn for_main(config: &Config) -> Capabilities {
    let needed = config.socket.as_deref().is_some_and(has_other_owner);
    if needed { Capabilities::DAC_OVERRIDE } else { Capabilities::empty() }
}

/// Whether `path`, or a folder above it, belongs to a user or group other than this process's. The
/// path is checked both as written and with its symbolic links resolved.
fn has_other_owner(path: &Path) -> bool {
    let own = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
    let paths = [path.canonicalize(), std::path::absolute(path)];
    let mut ancestors =
        paths.iter().flatten().flat_map(|path| path.ancestors()).flat_map(Path::metadata);
    ancestors.any(|ancestor| (ancestor.uid(), ancestor.gid()) != own)
}
