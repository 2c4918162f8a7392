//! The whole simulation: the nodes, the network and the applications, and the methods by which a
//! test runs and disturbs them.

mod attacks;
mod cross_traffic;
mod hand_over;
mod jobs;
mod questions;

use std::time::Duration;

pub use cross_traffic::CubicId;
use rand::prelude::*;
use senic_keymgr::audit;
use senic_transport::{ControlToEngine, Incoming, Instant, NoAnswer, PeerView, Wakeups};
use senic_wire::{DropReason, Header, Kind, OpenRequest, Refusal, User, WorkerId};

use crate::cubic::Cubic;
use crate::event_queue::{Event, EventQueue, Thread};
use crate::memory::{MemoryRings, Owner};
use crate::network::{Faults, Packet, Rail};
use crate::node::{Node, NodeSpec, SimNic};
use crate::{Flow, FlowEnd, Outcome, Rank};

/// The virtual time that it takes to wake a thread, or to run one iteration of its loop. Packets
/// gather into bursts meanwhile.
const LOOP_TIME: Duration = Duration::from_micros(1);

/// Identifies a flow within its world.
#[derive(Clone, Copy, Debug)]
pub struct FlowId(usize);

/// One simulation. Nodes are named by their indexes in the list that [`World::new`] was given.
pub struct World {
    /// The seed of `rng`, which is printed when a test fails.
    seed: u64,
    now: Instant,
    rng: SmallRng,
    event_queue: EventQueue,
    specs: Vec<NodeSpec>,
    /// The indexes of the nodes that may be each node's peers.
    peers: Vec<Vec<usize>>,
    /// Indexed by node, and then by rail.
    rails: Vec<Vec<Rail>>,
    nodes: Vec<Node>,
    /// Each flow, with the opener's application and then the acceptor's.
    flows: Vec<(Flow, [FlowEnd; 2])>,
    /// The ranks of all jobs.
    ranks: Vec<Rank>,
    /// The TCP connections of the cross traffic; `None` for one that has been stopped.
    connections: Vec<Option<Cubic>>,
    /// Every handshake and control packet that has passed the switch, kept for replays.
    captured: Vec<Packet>,
    /// The outcome of the question that has been asked, once it has one.
    answer: Option<Result<Vec<u8>, NoAnswer>>,
}

impl World {
    /// Starts a node for each spec. Node 0 is a peer of all the others, which are not peers of each
    /// other.
    pub fn new(seed: u64, specs: Vec<NodeSpec>) -> Self {
        audit::start();
        let count = specs.len();
        let mut world = Self {
            seed,
            now: Instant(0),
            rng: SmallRng::seed_from_u64(seed),
            event_queue: EventQueue::default(),
            peers: (0..count)
                .map(|node| if node == 0 { (1..count).collect() } else { vec![0] })
                .collect(),
            rails: specs
                .iter()
                .map(|spec| spec.rails.iter().copied().map(Rail::new).collect())
                .collect(),
            specs,
            nodes: Vec::new(),
            flows: Vec::new(),
            ranks: Vec::new(),
            connections: Vec::new(),
            captured: Vec::new(),
            answer: None,
        };
        world.nodes = (0..count).map(|node| world.boot(node)).collect();
        world
    }

    /// Starts and configures a new instance of the node.
    fn boot(&mut self, node: usize) -> Node {
        self.event_queue.wake(Thread::Control { node }, self.now);
        let mut booted = Node::start(self.now, node, &self.specs, &mut self.rng);
        booted.configure(self.now, node, &self.specs, &self.peers[node]);
        booted
    }

    /// Changes a running node's configuration. The numbers of workers and rails must stay the same.
    pub fn reconfigure(&mut self, node: usize, change: impl FnOnce(&mut NodeSpec)) {
        change(&mut self.specs[node]);
        self.nodes[node].configure(self.now, node, &self.specs, &self.peers[node]);
        self.event_queue.wake(Thread::Control { node }, self.now);
    }

    pub fn elapsed(&self) -> Duration {
        self.now - Instant(0)
    }

    pub fn start_flow(&mut self, flow: Flow) -> FlowId {
        self.event_queue.wake(Thread::Control { node: flow.nodes[0] }, self.now);
        self.flows.push((flow, Default::default()));
        FlowId(self.flows.len() - 1)
    }

    /// The flow's two applications: the opener's, then the acceptor's.
    pub fn ends(&self, flow: FlowId) -> &[FlowEnd; 2] {
        &self.flows[flow.0].1
    }

    pub fn outcomes(&self, flow: FlowId) -> [Option<Outcome>; 2] {
        self.ends(flow).each_ref().map(|end| end.outcome)
    }

    /// Makes the application at one side of the flow stop or resume reading its stream.
    pub fn set_reading(&mut self, flow: FlowId, side: usize, reading: bool) {
        self.flows[flow.0].1[side].stopped_reading = !reading;
        self.step_application(flow.0, side);
    }

    pub fn kill_application(&mut self, flow: FlowId, side: usize) {
        if self.ends(flow)[side].has_started() {
            self.flows[flow.0].1[side].outcome.get_or_insert(Outcome::Killed);
            self.step_application(flow.0, side);
        }
    }

    pub fn set_faults(&mut self, node: usize, rail: usize, faults: Faults) {
        self.rails[node][rail].faults = faults;
    }

    pub fn set_delay(&mut self, node: usize, rail: usize, delay: Duration) {
        self.rails[node][rail].spec.delay = delay;
    }

    pub fn pause_worker(&mut self, node: usize, worker: usize, time: Duration) {
        self.event_queue.pause(Thread::Worker { node, worker }, self.now + time);
    }

    pub fn pause_control(&mut self, node: usize, time: Duration) {
        self.event_queue.pause(Thread::Control { node }, self.now + time);
    }

    /// Makes `node` start a handshake with `peer`.
    pub fn rekey(&mut self, node: usize, peer: usize) {
        let instance = &mut self.nodes[node];
        instance
            .control
            .rekey(instance.local_time(self.now), instance.peers[peer].expect("a peer"));
        self.event_queue.wake(Thread::Control { node }, self.now);
    }

    /// Makes the node say goodbye to its peers, as it does before it exits.
    pub fn shut_down(&mut self, node: usize) {
        self.nodes[node].control.shut_down();
        self.send_to_workers(node);
        self.pause_control(node, Duration::from_secs(3600));
    }

    /// Kills the node and its applications, and starts it again.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node] = self.boot(node);
        for rank in &mut self.ranks {
            rank.is_killed |= rank.endpoint.address().node.0 == node as u64;
        }
        for (flow, ends) in &mut self.flows {
            for (end, _) in ends.iter_mut().zip(flow.nodes).filter(|&(_, on)| on == node) {
                if end.channel.take().is_some() {
                    end.outcome = Some(Outcome::Killed);
                }
            }
        }
    }

    /// What `node` knows of `peer`.
    pub fn peer(&self, node: usize, peer: usize) -> PeerView {
        let instance = &self.nodes[node];
        instance.peers[peer].and_then(|peer| instance.control.peer(peer)).expect("a peer")
    }

    pub fn drops(&self, node: usize, reason: DropReason) -> u64 {
        self.nodes[node].control.drops(reason)
    }

    /// How many channels have not been released, on all nodes together.
    pub fn open_channels(&self) -> usize {
        self.nodes.iter().map(|node| node.open_channels).sum()
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Runs until `done` is true, for at most `limit`. Returns whether `done` came true.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        while !done(self) {
            let Some((at, event)) = self.event_queue.next(end) else {
                self.now = end;
                return false;
            };
            self.now = at;
            match event {
                Event::AtSwitch(packet) => self.switch(packet),
                Event::AtRail(packet) => self.deliver(packet),
                Event::Tick(flow) => self.tick(flow),
                Event::SegmentAtSwitch(segment) => self.switch_segment(segment),
                Event::SegmentOutcome { segment, was_lost } => {
                    self.on_segment_outcome(segment, was_lost)
                }
                Event::Run(Thread::Control { node }) => self.run_control(node),
                // A hand-over may have left the node with fewer workers.
                Event::Run(Thread::Worker { node, worker })
                    if worker >= self.specs[node].workers => {}
                Event::Run(Thread::Worker { node, worker }) => self.run_worker(node, worker),
            }
        }
        true
    }

    /// Runs until each flow's opener has an outcome, each rank has finished and no channel is left, for
    /// at most `limit`. Returns whether that happened.
    pub fn settle(&mut self, limit: Duration) -> bool {
        self.run_until(limit, |world| {
            world.open_channels() == 0
                && world.flows.iter().all(|(_, ends)| ends[0].outcome.is_some())
                && world.ranks.iter().all(Rank::has_finished)
        })
    }

    /// Queues a packet for its destination rail, unless that is on another switch, drops packets of
    /// this kind, or has a full queue.
    fn switch(&mut self, packet: Packet) {
        let switch = self.rails[packet.from.node][packet.from.rail].spec.switch;
        let (kind, rail) = (
            Header::parse(&packet.bytes).ok().map(|header| header.kind),
            &mut self.rails[packet.to.node][packet.to.rail],
        );
        if rail.spec.switch == switch
            && (kind.is_none() || kind != rail.faults.dropped_kind)
            && let Some(at) = rail.enqueue(self.now, packet.bytes.len())
        {
            if kind.is_some_and(|kind| kind != Kind::Data) {
                self.captured.push(packet.clone());
            }
            self.event_queue.add(at, Event::AtRail(packet));
        }
    }

    /// Gives a packet that has reached its rail to a worker, and wakes that worker.
    fn deliver(&mut self, mut packet: Packet) {
        if self.rng.random_bool(self.rails[packet.from.node][packet.from.rail].faults.redirection) {
            for port in [&mut packet.from, &mut packet.to] {
                port.rail = self.rng.random_range(0..self.rails[port.node].len());
            }
        }
        let (node, spec) = (packet.to.node, &self.specs[packet.to.node]);
        let worker = (packet.to.rail + usize::from(spec.misdirected)) % spec.workers;
        self.nodes[node].workers[worker].deliver(packet);
        self.event_queue.wake(Thread::Worker { node, worker }, self.now + LOOP_TIME);
    }

    fn run_worker(&mut self, node: usize, worker: usize) {
        let (now, instance) = (self.now, &mut self.nodes[node]);
        let emit = |at, packet| _ = self.event_queue.add(at, Event::AtSwitch(packet));
        let mut nic = SimNic { now, node, rails: &mut self.rails[node], rng: &mut self.rng, emit };
        let local = instance.local_time(now);
        let thread = &mut instance.workers[worker];
        let trunks_before = thread.new_trunks.len();
        let sleeps = thread.run(local, &mut nic);
        let (mut wakeups, deadline) = (thread.worker.take_wakeups(), thread.worker.deadline());
        let is_application = |owner: &mut Owner| !matches!(owner, Owner::Trunk(_));
        let woken = Vec::from_iter(thread.worker.follow_up().extract_if(.., is_application));
        wakeups.control |= thread.new_trunks.len() > trunks_before;
        instance.from_workers.extend(thread.worker.take_for_control());
        wakeups.control |= !instance.from_workers.is_empty();
        let next = if sleeps { instance.world_time(deadline) } else { now };
        self.event_queue.wake(Thread::Worker { node, worker }, next.max(now + LOOP_TIME));
        self.wake(node, wakeups);
        self.wake_applications(woken);
    }

    fn wake_applications(&mut self, woken: Vec<Owner>) {
        for owner in woken {
            match owner {
                Owner::Flow(flow, side) => self.step_application(flow, side),
                Owner::Rank(rank) => self.run_rank(rank),
                Owner::Trunk(_) => {}
            }
        }
    }

    fn wake(&mut self, node: usize, wakeups: Wakeups) {
        let workers = wakeups.workers().map(|worker| Thread::Worker { node, worker: worker.0 });
        for thread in workers.chain(wakeups.control.then_some(Thread::Control { node })) {
            self.event_queue.wake(thread, self.now + LOOP_TIME);
        }
    }

    fn send_to_workers(&mut self, node: usize) {
        let Node { control, workers, .. } = &mut self.nodes[node];
        for (WorkerId(worker), message) in control.take_for_workers() {
            workers[worker].from_control.push(message);
            self.event_queue.wake(Thread::Worker { node, worker }, self.now + LOOP_TIME);
        }
    }

    /// Runs the application at one side of a flow, and rings its channel's doorbell if need be.
    fn step_application(&mut self, index: usize, side: usize) {
        let (flow, ends) = &mut self.flows[index];
        if let Some(channel) = ends[side].step(self.now, flow, index, side) {
            let node = flow.nodes[side];
            let WorkerId(worker) = channel.owner(self.specs[node].workers);
            self.nodes[node].workers[worker].doorbells.push(channel);
            self.event_queue.wake(Thread::Worker { node, worker }, self.now + LOOP_TIME);
        }
    }

    fn run_control(&mut self, node: usize) {
        let now = self.nodes[node].local_time(self.now);
        let Node { control, from_workers, .. } = &mut self.nodes[node];
        from_workers.drain(..).for_each(|message| control.on_worker_message(now, message));
        control.poll(now);
        while let Some(event) = self.nodes[node].control.take_for_engine() {
            self.on_control_event(now, node, event);
        }
        for index in 0..self.flows.len() {
            self.try_to_open(now, node, index);
        }
        self.open_trunks(now, node);
        let instance = &mut self.nodes[node];
        let next = instance.world_time(instance.control.deadline());
        self.event_queue.wake(Thread::Control { node }, next.max(self.now + LOOP_TIME));
        self.send_to_workers(node);
    }

    /// Opens the flow's channel if `node` is its opener, has not opened it yet, and is connected.
    /// The flow's index serves as the port.
    fn try_to_open(&mut self, now: Instant, node: usize, index: usize) {
        let (instance, (flow, ends)) = (&mut self.nodes[node], &mut self.flows[index]);
        if flow.nodes[0] != node || ends[0].has_started() {
            return;
        }
        let peer = instance.peers[flow.nodes[1]].expect("a peer");
        if instance.control.peer(peer).is_some_and(|peer| peer.connected) {
            let memory = MemoryRings::new(flow.window, Owner::Flow(index, 0));
            let request = OpenRequest {
                port: index as u16,
                window: flow.window,
                params: flow.params,
                user: User::default(),
            };
            let channel = instance.control.connect(now, peer, request, None, memory.clone());
            ends[0].channel = Some((channel.expect("room for a channel"), memory));
            self.nodes[node].open_channels += 1;
            self.tick(index);
        }
    }

    /// Runs the flow's opener, and schedules its next run if it sends messages.
    fn tick(&mut self, index: usize) {
        self.step_application(index, 0);
        let (flow, [opener, _]) = &self.flows[index];
        if let Some(messages) = flow.messages.filter(|_| opener.outcome.is_none()) {
            self.event_queue.add(self.now + messages.interval, Event::Tick(index));
        }
    }

    fn on_control_event(&mut self, now: Instant, node: usize, event: ControlToEngine) {
        match event {
            ControlToEngine::Incoming(incoming) if incoming.request.params.trunk => {
                self.accept_trunk(now, node, incoming)
            }
            ControlToEngine::Incoming(incoming) => self.accept(now, node, incoming),
            ControlToEngine::Opened(channel, Err(error)) => {
                if let Some(trunk) =
                    self.nodes[node].control.rings(channel).filter(|rings| rings.is_trunk())
                {
                    self.refuse_trunk(node, &trunk.clone());
                }
                for (_, [end, _]) in self.flows.iter_mut().filter(|(flow, _)| flow.nodes[0] == node)
                {
                    if end.channel.take_if(|(id, _)| *id == channel).is_some() {
                        end.outcome = Some(Outcome::NotOpened(error));
                    }
                }
            }
            ControlToEngine::Asked { peer, id, question } => {
                self.on_question(now, node, (peer, id), question.bytes())
            }
            ControlToEngine::Answered(_, answer) => self.answer = Some(answer),
            ControlToEngine::Released(id) if !self.nodes[node].trunks.remove(&id) => {
                self.nodes[node].open_channels -= 1
            }
            _ => {}
        }
    }

    /// Answers an open request for the flow that its port names.
    fn accept(&mut self, now: Instant, node: usize, incoming: Incoming) {
        let index = usize::from(incoming.request.port);
        let (flow, [_, end]) = &mut self.flows[index];
        assert!(!end.has_started(), "flow {index} was opened twice");
        let memory = MemoryRings::new(incoming.request.window, Owner::Flow(index, 1));
        let rings = (flow.has_listener).then(|| memory.clone()).ok_or(Refusal::NoListener);
        if let Some(channel) = self.nodes[node].control.answer(now, incoming, rings) {
            end.channel = Some((channel, memory));
            self.nodes[node].open_channels += 1;
            self.step_application(index, 1);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let (ledger, seed) = (audit::finish(), self.seed);
        if std::thread::panicking() {
            return eprintln!("seed {seed}, at {:?}", self.elapsed());
        }
        assert!(ledger.pairs() > 0, "seed {seed}: no encryption was recorded");
        assert_eq!(ledger.repeats, 0, "seed {seed}: a key and nonce pair was used twice");
    }
}
