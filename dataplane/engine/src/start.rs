//! From a configuration to running threads, and back.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use core_affinity::CoreId;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use senic_config::Config;
use senic_ipc::control::Connection;
use senic_keymgr::{Gate, Identity, USAGE_LIMIT};
use senic_transport::{Control, Group, Settings};
use senic_wire::WorkerId;
use zeroize::Zeroizing;

use crate::control::ControlThread;
use crate::crew::{Crew, Order};
use crate::network::Network;
use crate::runner::Runner;
use crate::{about, spawn};

/// Batches under way from one worker to another: 4 MiB, or 3 ms of a 10 Gb/s rail.
const PARCELS: usize = 64;

/// Bytes in the largest key file.
const MAX_KEY_FILE: u64 = 4000;

/// How late the kernel may wake a worker, in nanoseconds. Its default is half an ack's delay.
const TIMER_SLACK: Option<NonZeroU64> = NonZeroU64::new(1000);

/// A running engine. Dropping it says goodbye to the peers and stops the threads.
pub struct Threads {
    pub(crate) crew: Arc<Crew>,
    control: Option<JoinHandle<()>>,
    pub(crate) workers: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts the engine with a pinned thread for each worker.
    pub fn start(config: &Config) -> io::Result<Self> {
        let cores = choose_cores(config)?;
        let (mut threads, runners) = assemble(config, Some(&cores))?;
        for (number, (runner, id)) in runners.into_iter().zip(cores).enumerate() {
            let (report, pinned) = mpsc::channel();
            threads.workers.push(spawn(&format!("senic-worker-{number}"), move || {
                let _ = rustix::thread::set_current_timer_slack(TIMER_SLACK);
                let exists = id < rustix::thread::CpuSet::MAX_CPU;
                let _ = report.send(exists && core_affinity::set_for_current(CoreId { id }));
                runner.run_to_the_end();
            })?);
            if pinned.recv() != Ok(true) {
                let allowed = senic_host::allowed_cores()?;
                return Err(io::Error::other(format!(
                    "cores: cannot run on core {id}; choose from {allowed:?}"
                )));
            }
        }
        Ok(threads)
    }

    /// Returns the way to hand the engine a client, from any thread.
    pub fn entrance(&self) -> impl Fn(Connection) + Send + use<> {
        let crew = self.crew.clone();
        move |connection| crew.order(Order::Serve(connection))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.crew.order(Order::Stop);
        let _ = self.control.take().map(JoinHandle::join);
        self.crew.stopping.store(true, SeqCst);
        self.crew.workers.iter().for_each(|worker| worker.wake());
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

/// Checks what the configuration's parser cannot: the keys.
pub fn check(config: &Config) -> io::Result<()> {
    let identity = load_identity(config)?;
    config.peers.iter().try_for_each(|peer| {
        let gate = Gate::new(&identity, peer.public_key);
        gate.map(drop).map_err(|weak| io::Error::other(format!("peer {}: {weak}", peer.name)))
    })
}

fn load_identity(config: &Config) -> io::Result<Identity> {
    let text = senic_config::read_text(&config.key_file, MAX_KEY_FILE).map(Zeroizing::new);
    let identity = text.and_then(|text| Identity::from_text(&text).map_err(io::Error::other));
    identity.map_err(|error| about(format_args!("key file {}", config.key_file.display()), error))
}

/// One for each worker: as configured, or else a core for each rail while they last.
fn choose_cores(config: &Config) -> io::Result<Vec<usize>> {
    if let Some(cores) = &config.cores {
        return Ok(cores.iter().copied().take(config.rails.len()).collect());
    }
    let mut free = senic_host::allowed_cores()?;
    let choose = |rail: &senic_config::Rail| {
        // From the top: the first cores tend to have the host's own chores.
        let near = senic_host::cores_near(&rail.interface);
        let place = free.iter().rposition(|core| near.contains(core));
        Some(free.remove(place.or(free.len().checked_sub(1))?))
    };
    Ok(config.rails.iter().map_while(choose).collect())
}

/// Opens the rails and starts the control thread. Without `cores` there is one worker.
pub(crate) fn assemble(
    config: &Config,
    cores: Option<&[usize]>,
) -> io::Result<(Threads, Vec<Runner>)> {
    let identity = load_identity(config)?;
    let count = cores.map_or(1, <[_]>::len);
    let owner = |rail: usize| WorkerId(rail % count);
    let (network, rails) = Network::open(config, |rail| cores.map(|cores| cores[owner(rail).0]))?;
    let group = |senic_config::Group { name, rails, weights }| Group { name, rails, weights };
    let settings = Settings {
        name: config.name,
        workers: count,
        rails: network.setups(owner),
        groups: config.groups.iter().cloned().map(group).collect(),
        peer_timeout: config.peer_timeout,
        rekey_interval: config.rekey_interval,
        key_limit: USAGE_LIMIT,
        parcels: PARCELS,
    };
    let public_key = identity.public_key();
    let (control, workers) = Control::new(settings, identity, Box::new(UnwrapErr(SysRng)));

    let (orders, inbox) = mpsc::channel();
    let crew = Arc::new(Crew::new(count, orders)?);
    let runner = |(id, worker)| Runner::new(WorkerId(id), worker, crew.clone(), config.spin);
    let mut runners: Vec<_> = workers.into_iter().enumerate().map(runner).collect();
    for (id, rail) in rails.into_iter().enumerate() {
        runners[owner(id).0].add_rail(senic_wire::RailId(id), rail);
    }
    let thread = ControlThread::new(config.clone(), public_key, control, network, crew.clone())?;
    let control = Some(spawn("senic-control", move || thread.run(&inbox))?);
    Ok((Threads { crew, control, workers: Vec::new() }, runners))
}
