//! Which capabilities the daemon's threads keep once the rails are open.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use senic_config::Config;
use senic_host::Capabilities;

use crate::filter::Filter;

/// Ports below this are privileged, unless the host says otherwise.
pub(crate) const FIRST_FREE_PORT: u16 = 1024;

/// The control thread resolves neighbours, opens more rails, pins NAPI threads, and reads and saves files.
pub(crate) fn for_control(config: &Config, filter: &Filter) -> Capabilities {
    let Config { file, key_file, secret_files, peer_file, filter_file, port, .. } = config;
    let mut kept = Capabilities::NET_ADMIN | Capabilities::NET_RAW | Capabilities::IPC_LOCK;
    kept.set(Capabilities::NET_BIND_SERVICE, *port < FIRST_FREE_PORT);
    kept.set(Capabilities::SYS_NICE, config.rails.iter().any(|rail| rail.xdp.threaded_napi));
    kept.set(Capabilities::BPF, filter.needs_bpf_capability());
    let mut files =
        [file, filter_file].into_iter().chain(key_file).chain(peer_file).chain(secret_files);
    if files.any(|file| is_foreign(file)) {
        kept |= Capabilities::DAC_OVERRIDE | Capabilities::CHOWN | Capabilities::FOWNER;
    }
    kept | for_main(config)
}

/// The main thread removes the control socket in the end.
pub(crate) fn for_main(config: &Config) -> Capabilities {
    let needed = config.socket.as_deref().is_some_and(is_foreign);
    if needed { Capabilities::DAC_OVERRIDE } else { Capabilities::empty() }
}

/// Whether it, or a folder above it, belongs to a user or group other than this process's.
fn is_foreign(path: &Path) -> bool {
    let own = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
    let ways = [path.canonicalize(), std::path::absolute(path)];
    let mut steps = ways.iter().flatten().flat_map(|way| way.ancestors()).flat_map(Path::metadata);
    steps.any(|step| (step.uid(), step.gid()) != own)
}
