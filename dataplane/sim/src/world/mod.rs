//! The nodes, the network and the applications together, and the levers that a test pulls.

mod intruders;

use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::audit;
use senic_transport::{ControlToEngine, Incoming, Instant, PeerView, Wakeups};
use senic_wire::{DropReason, Header, Kind, OpenRequest, Refusal, User, WorkerId};

use crate::agenda::{Agenda, Event, Thread};
use crate::memory::Memory;
use crate::network::{Faults, Packet, Rail};
use crate::node::{Node, NodeSpec, Wire};
use crate::{Flow, FlowEnd, Outcome};

/// What waking a thread takes, and one turn of its loop. Packets gather into batches meanwhile.
const TURN: Duration = Duration::from_micros(1);

#[derive(Clone, Copy, Debug)]
pub struct FlowId(usize);

pub struct World {
    seed: u64,
    now: Instant,
    rng: SmallRng,
    agenda: Agenda,
    specs: Vec<NodeSpec>,
    /// For each node, the nodes that it knows.
    peers: Vec<Vec<usize>>,
    rails: Vec<Vec<Rail>>,
    nodes: Vec<Node>,
    flows: Vec<(Flow, [FlowEnd; 2])>,
    /// Every handshake and control packet so far.
    overheard: Vec<Packet>,
    /// For each node, the channels that it has not released.
    open_channels: Vec<usize>,
}

impl World {
    /// Node 0 is a peer of all the others.
    pub fn new(seed: u64, specs: Vec<NodeSpec>) -> Self {
        audit::start();
        let count = specs.len();
        let mut world = Self {
            seed,
            now: Instant(0),
            rng: SmallRng::seed_from_u64(seed),
            agenda: Agenda::default(),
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
            overheard: Vec::new(),
            open_channels: vec![0; count],
        };
        world.nodes = (0..count).map(|node| world.boot(node)).collect();
        world
    }

    fn boot(&mut self, node: usize) -> Node {
        self.agenda.wake(Thread::Control { node }, self.now);
        let mut booted = Node::start(self.now, node, &self.specs, &mut self.rng);
        booted.configure(self.now, node, &self.specs, &self.peers[node]);
        booted
    }

    /// Changes a running node's configuration, but for its workers and its number of rails.
    pub fn reconfigure(&mut self, node: usize, change: impl FnOnce(&mut NodeSpec)) {
        change(&mut self.specs[node]);
        self.nodes[node].configure(self.now, node, &self.specs, &self.peers[node]);
        self.agenda.wake(Thread::Control { node }, self.now);
    }

    pub fn elapsed(&self) -> Duration {
        self.now - Instant(0)
    }

    pub fn start_flow(&mut self, flow: Flow) -> FlowId {
        self.agenda.wake(Thread::Control { node: flow.nodes[0] }, self.now);
        self.flows.push((flow, Default::default()));
        FlowId(self.flows.len() - 1)
    }

    /// The opener's end, then the acceptor's.
    pub fn ends(&self, flow: FlowId) -> &[FlowEnd; 2] {
        &self.flows[flow.0].1
    }

    pub fn outcomes(&self, flow: FlowId) -> [Option<Outcome>; 2] {
        self.ends(flow).each_ref().map(|end| end.outcome)
    }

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
        self.agenda.pause(Thread::Worker { node, worker }, self.now + time);
    }

    pub fn pause_control(&mut self, node: usize, time: Duration) {
        self.agenda.pause(Thread::Control { node }, self.now + time);
    }

    pub fn rekey(&mut self, node: usize, peer: usize) {
        let this = &mut self.nodes[node];
        this.control.rekey(this.local_time(self.now), this.peers[peer].expect("a peer"));
        self.agenda.wake(Thread::Control { node }, self.now);
    }

    /// Makes the node say goodbye, as it does before it exits.
    pub fn shut_down(&mut self, node: usize) {
        self.nodes[node].control.shut_down();
        self.send_to_workers(node);
        self.pause_control(node, Duration::from_secs(3600));
    }

    /// Kills the node and its applications, and starts it again.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node] = self.boot(node);
        self.open_channels[node] = 0;
        for (flow, ends) in &mut self.flows {
            for (end, _) in ends.iter_mut().zip(flow.nodes).filter(|&(_, on)| on == node) {
                if end.channel.take().is_some() {
                    end.outcome = Some(Outcome::Killed);
                }
            }
        }
    }

    pub fn peer(&self, node: usize, peer: usize) -> PeerView {
        let this = &self.nodes[node];
        this.peers[peer].and_then(|peer| this.control.peer(peer)).expect("a peer")
    }

    pub fn drops(&self, node: usize, reason: DropReason) -> u64 {
        self.nodes[node].control.drops(reason)
    }

    pub fn open_channels(&self) -> usize {
        self.open_channels.iter().sum()
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns whether `done` came true within `limit`.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        while !done(self) {
            let Some((at, event)) = self.agenda.next(end) else {
                self.now = end;
                return false;
            };
            self.now = at;
            match event {
                Event::AtSwitch(packet) => self.switch(packet),
                Event::AtRail(packet) => self.deliver(packet),
                Event::Tick(flow) => self.tick(flow),
                Event::Run(Thread::Control { node }) => self.run_control(node),
                Event::Run(Thread::Worker { node, worker }) => self.run_worker(node, worker),
            }
        }
        true
    }

    /// Runs until each flow's opener has an outcome and no channel is left.
    pub fn settle(&mut self, limit: Duration) -> bool {
        self.run_until(limit, |world| {
            world.open_channels() == 0
                && world.flows.iter().all(|(_, ends)| ends[0].outcome.is_some())
        })
    }

    fn switch(&mut self, packet: Packet) {
        let switch = self.rails[packet.from.node][packet.from.rail].spec.switch;
        let (kind, rail) = (
            Header::parse(&packet.bytes).ok().map(|header| header.kind),
            &mut self.rails[packet.to.node][packet.to.rail],
        );
        if rail.spec.switch == switch
            && (kind.is_none() || kind != rail.faults.censored)
            && let Some(at) = rail.enqueue(self.now, packet.bytes.len())
        {
            if kind.is_some_and(|kind| kind != Kind::Data) {
                self.overheard.push(packet.clone());
            }
            self.agenda.add(at, Event::AtRail(packet));
        }
    }

    fn deliver(&mut self, mut packet: Packet) {
        if self.rng.random_bool(self.rails[packet.from.node][packet.from.rail].faults.redirection) {
            for port in [&mut packet.from, &mut packet.to] {
                port.rail = self.rng.random_range(0..self.rails[port.node].len());
            }
        }
        let (node, spec) = (packet.to.node, &self.specs[packet.to.node]);
        let worker = (packet.to.rail + usize::from(spec.misdirected)) % spec.workers;
        self.nodes[node].workers[worker].deliver(packet);
        self.agenda.wake(Thread::Worker { node, worker }, self.now + TURN);
    }

    fn run_worker(&mut self, node: usize, worker: usize) {
        let (now, this) = (self.now, &mut self.nodes[node]);
        let emit = |at, packet| _ = self.agenda.add(at, Event::AtSwitch(packet));
        let mut wire = Wire { now, node, rails: &mut self.rails[node], rng: &mut self.rng, emit };
        let local = this.local_time(now);
        let thread = &mut this.workers[worker];
        let sleeps = thread.run(local, &mut wire);
        let (mut wakeups, deadline) = (thread.worker.take_wakeups(), thread.worker.deadline());
        let woken = std::mem::take(thread.worker.follow_up());
        this.from_workers.extend(thread.worker.take_for_control());
        wakeups.control |= !this.from_workers.is_empty();
        let next = if sleeps { this.world_time(deadline) } else { now };
        self.agenda.wake(Thread::Worker { node, worker }, next.max(now + TURN));
        self.wake(node, wakeups);
        for (flow, side) in woken {
            self.step_application(flow, side);
        }
    }

    fn wake(&mut self, node: usize, wakeups: Wakeups) {
        let workers = wakeups.workers().map(|worker| Thread::Worker { node, worker: worker.0 });
        for thread in workers.chain(wakeups.control.then_some(Thread::Control { node })) {
            self.agenda.wake(thread, self.now + TURN);
        }
    }

    fn send_to_workers(&mut self, node: usize) {
        let Node { control, workers, .. } = &mut self.nodes[node];
        for (WorkerId(worker), message) in control.take_for_workers() {
            workers[worker].from_control.push(message);
            self.agenda.wake(Thread::Worker { node, worker }, self.now + TURN);
        }
    }

    fn step_application(&mut self, index: usize, side: usize) {
        let (flow, ends) = &mut self.flows[index];
        if let Some(channel) = ends[side].step(self.now, flow, index, side) {
            let (node, worker) = (flow.nodes[side], channel.owner().0);
            self.nodes[node].workers[worker].doorbells.push(channel);
            self.agenda.wake(Thread::Worker { node, worker }, self.now + TURN);
        }
    }

    fn run_control(&mut self, node: usize) {
        let now = self.nodes[node].local_time(self.now);
        let Node { control, from_workers, .. } = &mut self.nodes[node];
        from_workers.drain(..).for_each(|message| control.on_worker_message(now, message));
        control.poll(now);
        while let Some(notice) = self.nodes[node].control.take_for_engine() {
            self.on_notice(now, node, notice);
        }
        for index in 0..self.flows.len() {
            self.try_to_open(now, node, index);
        }
        let this = &mut self.nodes[node];
        let next = this.world_time(this.control.deadline());
        self.agenda.wake(Thread::Control { node }, next.max(self.now + TURN));
        self.send_to_workers(node);
    }

    fn try_to_open(&mut self, now: Instant, node: usize, index: usize) {
        let (this, (flow, ends)) = (&mut self.nodes[node], &mut self.flows[index]);
        if flow.nodes[0] != node || ends[0].has_started() {
            return;
        }
        let peer = this.peers[flow.nodes[1]].expect("a peer");
        if this.control.peer(peer).is_some_and(|peer| peer.connected) {
            let memory = Memory::new(flow.window, (index, 0));
            let request = OpenRequest {
                port: index as u16,
                window: flow.window,
                params: flow.params,
                user: User::default(),
            };
            let channel = this.control.connect(now, peer, request, None, memory.clone());
            ends[0].channel = Some((channel.expect("room for a channel"), memory));
            self.open_channels[node] += 1;
            self.tick(index);
        }
    }

    fn tick(&mut self, index: usize) {
        self.step_application(index, 0);
        let (flow, [opener, _]) = &self.flows[index];
        if let Some(messages) = flow.messages.filter(|_| opener.outcome.is_none()) {
            self.agenda.add(self.now + messages.interval, Event::Tick(index));
        }
    }

    fn on_notice(&mut self, now: Instant, node: usize, notice: ControlToEngine) {
        match notice {
            ControlToEngine::Incoming(incoming) => self.accept(now, node, incoming),
            ControlToEngine::Opened(channel, Err(error)) => {
                for (_, [end, _]) in self.flows.iter_mut().filter(|(flow, _)| flow.nodes[0] == node)
                {
                    if end.channel.take_if(|(id, _)| *id == channel).is_some() {
                        end.outcome = Some(Outcome::NotOpened(error));
                    }
                }
            }
            ControlToEngine::Released(_) => self.open_channels[node] -= 1,
            _ => {}
        }
    }

    fn accept(&mut self, now: Instant, node: usize, incoming: Incoming) {
        let index = usize::from(incoming.request.port);
        let (flow, [_, end]) = &mut self.flows[index];
        assert!(!end.has_started(), "flow {index} was opened twice");
        let memory = Memory::new(incoming.request.window, (index, 1));
        let rings = (flow.listened_for).then(|| memory.clone()).ok_or(Refusal::NoListener);
        if let Some(channel) = self.nodes[node].control.answer(now, incoming, rings) {
            end.channel = Some((channel, memory));
            self.open_channels[node] += 1;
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
