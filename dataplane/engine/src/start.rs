//! Builds an engine from a configuration, starts its threads, and stops them.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock, mpsc};
use std::thread::JoinHandle;

use core_affinity::CoreId;
use senic_config::{Backend, Config, Mistake};
use senic_host::{Capabilities, Netlink, keep_capabilities};
use senic_ipc::control::Connection;
use senic_wire::WorkerId;
use senic_wire::limits::MAX_WORKERS;

use crate::control::ControlThread;
use crate::cosched::Coscheduler;
use crate::filter::{Filter, store};
use crate::hand_over::{Predecessor, Supervised};
use crate::messages::ToControl;
use crate::network::Network;
use crate::runtime::Runtime;
use crate::worker::WorkerLoop;
use crate::{keys, privilege, spawn};

/// How late the kernel may wake a worker, in nanoseconds. The kernel's default slack is as much as
/// half of the time for which an acknowledgement is delayed.
const TIMER_SLACK: Option<NonZeroU64> = NonZeroU64::new(1000);

/// A running engine. Dropping it says goodbye to the peers and stops the threads.
pub struct Threads {
    pub(crate) runtime: Arc<Runtime>,
    /// The control thread. `None` once it has been joined.
    control: Option<JoinHandle<()>>,
    /// The worker threads, or an embedded engine's progress thread.
    pub(crate) workers: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts the control thread. The caller adds the threads that run the workers.
    pub(crate) fn new(control: ControlThread) -> io::Result<Self> {
        let runtime = control.runtime();
        Ok(Self {
            runtime,
            control: Some(spawn("senic-control", move || control.run())?),
            workers: Vec::new(),
        })
    }

    /// Starts the engine with a pinned thread for each worker. The calling thread loses its
    /// capabilities, and the others keep only what they need.
    ///
    /// With a `predecessor`, the engine takes the node over from that daemon. Only a `supervised` engine
    /// can hand it over in turn.
    pub fn start(
        config: &Config,
        supervised: Option<Supervised>,
        mut predecessor: Option<Predecessor>,
    ) -> io::Result<Self> {
        let cores = choose_cores(config)?;
        let (mut control, mut worker_loops) = assemble(config, Some(&cores), predecessor.as_mut())?;
        let pinned = cores.into_iter().enumerate().map(spawn_worker);
        let (senders, workers): (Vec<_>, _) = pinned.collect::<io::Result<_>>()?;
        let capabilities = privilege::for_control(config, control.filter());
        if let Some(predecessor) = predecessor {
            control.take_over(predecessor, &mut worker_loops)?;
        }
        keep_capabilities(capabilities)?;
        control.start_workers(senders, worker_loops, supervised);
        let mut threads = Self::new(control)?;
        threads.workers = workers;
        keep_capabilities(privilege::for_main(config))?;
        Ok(threads)
    }

    /// A thread that accepts connections holds this lock for reading, from just before it accepts one until
    /// it has passed that on. A hand-over then finds each connection in the engine or in its listener.
    pub fn accept_lock(&self) -> Arc<RwLock<()>> {
        self.runtime.accept_lock.clone()
    }

    /// Returns a function that hands a client's connection to the engine, from any thread.
    pub fn client_sink(&self) -> impl Fn(Connection) + Clone + Send + use<> {
        let runtime = self.runtime.clone();
        move |connection| _ = runtime.serve(connection)
    }

    /// Asks the control thread to read and apply the configuration's files again. That thread logs
    /// the outcome.
    pub fn reload(&self) {
        self.runtime.send_to_control([ToControl::Reload]);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.runtime.send_to_control([ToControl::Stop]);
        let _ = self.control.take().map(JoinHandle::join);
        self.runtime.stopping.store(true, SeqCst);
        self.runtime.workers.iter().for_each(|worker| worker.wake());
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

/// Starts a worker's thread on the core `id`. The thread waits to be sent its worker.
fn spawn_worker(
    (number, id): (usize, usize),
) -> io::Result<(mpsc::Sender<WorkerLoop>, JoinHandle<()>)> {
    let ((pinned_sender, pinned), (sender, receiver)) = (mpsc::channel(), mpsc::channel());
    let thread = spawn(&format!("senic-worker-{number}"), move || {
        let _ = rustix::thread::set_current_timer_slack(TIMER_SLACK);
        let exists = id < rustix::thread::CpuSet::MAX_CPU;
        let _ = keep_capabilities(Capabilities::empty());
        let _ = pinned_sender.send(exists && core_affinity::set_for_current(CoreId { id }));
        WorkerLoop::run_pinned(receiver);
    })?;
    if pinned.recv() != Ok(true) {
        let allowed = senic_host::allowed_cores()?;
        let message = format!("cores: cannot run on core {id}; choose from {allowed:?}");
        return Err(io::Error::other(message));
    }
    Ok((sender, thread))
}

/// Checks what the configuration's parser cannot: the keys, the live rules, and that this build has
/// the backends.
pub fn check(config: &Config) -> io::Result<()> {
    if !senic_nic::HAS_DPDK {
        crate::network::start_dpdk(config)?;
    }
    let credentials = keys::load(config, None)?;
    keys::cipher_library(config)?;
    store::load(&config.filter_file)?;
    config.peers.iter().try_for_each(|peer| keys::peer_setup(config, &credentials, peer).map(drop))
}

/// The mistakes in a configuration that show beside this host's key and addresses.
pub fn mistakes(config: &Config) -> io::Result<Vec<Mistake>> {
    let own_key = keys::load(config, None)?.identity.public_key();
    let host = Netlink::new().and_then(|netlink| netlink.host_addresses()).unwrap_or_default();
    Ok(config.mistakes(Some(own_key), &host))
}

/// Returns a core for each worker that the rails ask for, and fewer if the cores run out. The cores
/// are the configured ones, or else allowed cores, preferably near each rail's NIC.
fn choose_cores(config: &Config) -> io::Result<Vec<usize>> {
    let workers = config.rails.iter().flat_map(|rail| std::iter::repeat_n(rail, rail.workers));
    if let Some(cores) = &config.cores {
        return Ok(cores.iter().copied().take(workers.count()).collect());
    }
    let (mut free, netlink) = (senic_host::allowed_cores()?, Netlink::new()?);
    let choose = |rail: &senic_config::Rail| {
        // Take the highest-numbered core, since the host's housekeeping tends to run on the first.
        let interface = netlink.rail_interface(rail.interface.as_deref(), rail.address);
        let near_nic = senic_host::cores_near(&interface.unwrap_or_default());
        let index = free.iter().rposition(|core| near_nic.contains(core));
        Some(free.remove(index.or(free.len().checked_sub(1))?))
    };
    Ok(workers.take(MAX_WORKERS).map_while(choose).collect())
}

/// Opens the rails and builds the control thread and the workers, without running them. `cores` has
/// a core for each worker. `None` means an embedded engine, which has one worker and no
/// coscheduler.
pub(crate) fn assemble(
    config: &Config,
    cores: Option<&[usize]>,
    mut predecessor: Option<&mut Predecessor>,
) -> io::Result<(ControlThread, Vec<WorkerLoop>)> {
    let (to_control, inbox) = mpsc::channel();
    let runtime = Arc::new(Runtime::new(cores.map_or(1, <[_]>::len), to_control)?);
    // A daemon always loads the XDP program: a reload may add an `xdp` rail after the daemon has
    // given up the capability to load it.
    let load_xdp = cores.is_some()
        || config.rails.iter().any(|rail| matches!(rail.backend, Backend::Auto | Backend::Xdp));
    let filter = Filter::new(runtime.now(), config, load_xdp)?;
    let mut network = Network::new(filter, runtime.clone(), cores.unwrap_or_default().into())?;
    if let Some(Predecessor { inventory, files, .. }) = predecessor.as_deref_mut() {
        network.filter.inherit(
            runtime.now(),
            &inventory.live_rules,
            inventory.filter_file.as_ref(),
        )?;
        network.inherit(&inventory.network, files)?;
    }
    let inventory = predecessor.map(|predecessor| &predecessor.inventory);
    let coscheduler = cores.map(|_| Coscheduler::start(runtime.clock)).transpose()?;
    let (control, workers) =
        ControlThread::new((config, inventory), network, coscheduler, runtime.clone(), inbox)?;
    let worker_loop = |(id, worker)| WorkerLoop::new(WorkerId(id), worker, runtime.clone());
    Ok((control, workers.into_iter().enumerate().map(worker_loop).collect()))
}
