//! The `schemes` scenario: compares three places to encrypt a message, on the same bare AF_XDP
//! socket.
//!
//! Each node has an application thread, and a worker that moves packets. One message is in flight
//! at a time. A byte counts as arrived when the receiving application has it authenticated.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey};
use senic_lab::Pattern;

use crate::cpu::thread_seconds;
use crate::plan::{Effort, Scenario, Selection};
use crate::report::Measurement;
use crate::systems::floor::Floor;
use crate::systems::sealed::{Sealed, key, nonce};
use crate::systems::{Kind, System, Tuning};
use crate::testbed::Testbed;
use crate::trial::{Side, Trial, TrialState, join};
use crate::workload::{Connection, Workload};

/// Each case's name, and the bytes in its messages.
const SIZES: [(&str, usize); 4] =
    [("1KiB", 1 << 10), ("16KiB", 16 << 10), ("256KiB", 256 << 10), ("4MiB", 4 << 20)];
const METRICS: [&str; 3] = ["first_byte_us", "last_byte_us", "app_cpu_us"];

/// Nothing is resent, so a message that takes this long has lost a packet.
const LOSS_TIMEOUT: Duration = Duration::from_millis(300);

/// Which thread encrypts (seals) and decrypts (opens) a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scheme {
    /// The application seals and opens whole messages.
    Host,
    /// A separate thread on each node seals and opens whole messages.
    Coprocessor,
    /// The worker seals and opens each packet.
    Inline,
}

/// A message, or a part of one, on its way between threads. The buffer is sent back for reuse, so
/// that no page fault is timed.
struct Chunk {
    /// The message's sequence number.
    number: u64,
    /// The offset of `bytes` within the message.
    start_offset: usize,
    bytes: Vec<u8>,
}

/// The receiving application's report that a whole message has arrived.
struct Delivery {
    /// The message's sequence number.
    number: u64,
    /// When the application had the message's first byte, and when its last.
    times: [Instant; 2],
    /// CPU seconds that the receiving application spent on the message.
    cpu: f64,
}

/// One round of one scheme.
struct Run<'a> {
    scheme: Scheme,
    /// Bytes of plaintext in each message.
    size: usize,
    key: LessSafeKey,
    /// The sending node, and the receiving node.
    sides: [Side<'a>; 2],
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Measurement>> {
    let name = |scheme: Scheme| format!("{scheme:?}").to_lowercase();
    let mut schemes = vec![Scheme::Host, Scheme::Coprocessor, Scheme::Inline];
    schemes.retain(|&scheme| selection.has_system(&name(scheme)));
    let mut tuning = Tuning::default();
    tuning.threaded_napi = true;
    let system = System { kind: Kind::Floor, offload: false };
    let trial = &Trial {
        conditions: Default::default(),
        system,
        tuning,
        mtu: 1500,
        workload: Workload::Bulk,
        time: effort.round / 2,
    };
    let (cores, mut measurements) = (testbed.cores, Vec::new());
    let lab = testbed.lab(trial.link_config())?;
    for (case, size) in SIZES.into_iter().filter(|(case, _)| selection.has_case(case)) {
        let rounds = effort.interleave(scenario, case, &schemes, |&scheme| {
            let shared = &TrialState::default();
            let sides =
                [0, 1].map(|node| Side { node, core: Some(cores[node]), lab, trial, shared });
            Run { scheme, size, key: key()?, sides }.run().context(name(scheme))
        })?;
        for (&scheme, rounds) in schemes.iter().zip(rounds) {
            measurements.extend(Measurement::all(
                scenario,
                case,
                &name(scheme),
                &METRICS,
                &rounds,
                "",
            ));
        }
    }
    Ok(measurements)
}

impl Run<'_> {
    /// Returns each metric's median over the messages, in microseconds.
    fn run(&self) -> Result<Vec<f64>> {
        let ((deliveries, delivered), [(sent, to_refill), (read, to_reuse)]) =
            (channel(), [channel(), channel()]);
        let mut samples = thread::scope(|scope| {
            let (to_worker, outbound) = channel();
            let (to_reader, inbound) = channel();
            let mut threads = Vec::new();
            // With the coprocessor scheme, puts a cipher thread in front of the queue `next`.
            let mut cipher = |node, next: Sender<Chunk>| {
                if self.scheme != Scheme::Coprocessor {
                    return next;
                }
                let (to_cipher, chunks) = channel();
                threads.push(self.spawn(scope, node, move || {
                    chunks
                        .iter()
                        .try_for_each(|chunk| Ok(next.send(self.apply_cipher(node, chunk)?)?))
                }));
                to_cipher
            };
            let (to_worker, to_reader) = (cipher(0, to_worker), cipher(1, to_reader));
            threads.push(self.spawn(scope, 0, move || self.transmit(&outbound, &sent)));
            threads.push(self.spawn(scope, 1, move || self.receive(&to_reader, &to_reuse)));
            threads.push(self.spawn(scope, 1, move || self.read(&inbound, &read, &deliveries)));
            let samples =
                join(self.spawn(scope, 0, move || self.write(&to_worker, &to_refill, &delivered)));
            self.sides[0].shared.stopped.store(true, Relaxed);
            threads.into_iter().try_for_each(join).and(samples)
        })?;
        ensure!(!samples.is_empty(), "no message arrived whole");
        let median = |metric: usize| {
            samples.sort_by(|one, other| one[metric].total_cmp(&other[metric]));
            samples[samples.len() / 2][metric] * 1e6
        };
        Ok((0..METRICS.len()).map(median).collect())
    }

    /// Runs `work` on a new thread, in the node's namespace and on its core.
    fn spawn<'s, T: Send + 's>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        node: usize,
        work: impl FnOnce() -> Result<T> + Send + 's,
    ) -> thread::ScopedJoinHandle<'s, Result<T>> {
        scope.spawn(move || self.sides[node].enter().and_then(|()| work()))
    }

    /// Bytes that the worker carries for each message. A message that is sealed whole has a tag.
    fn wire_size(&self) -> usize {
        self.size + if self.scheme == Scheme::Inline { 0 } else { AES_256_GCM.tag_len() }
    }

    /// Node 0 seals a whole message, and node 1 opens it.
    fn apply_cipher(&self, node: usize, mut chunk: Chunk) -> Result<Chunk> {
        let (key, nonce) = (&self.key, nonce(0, chunk.number.to_be_bytes()));
        let outcome = match node {
            0 => key.seal_in_place_append_tag(nonce, Aad::empty(), &mut chunk.bytes),
            _ => key.open_in_place(nonce, Aad::empty(), &mut chunk.bytes).map(drop),
        };
        chunk.bytes.truncate(if node == 0 { usize::MAX } else { self.size });
        outcome.map(|()| chunk).or(Err(anyhow!("a message did not open")))
    }

    /// Opens a node's AF_XDP socket, which encrypts packets only in the inline scheme.
    fn connection(&self, node: usize) -> Result<Sealed<'_, Floor>> {
        let connection = Sealed::new(&self.sides[node], Floor::open(&self.sides[node])?)?;
        Ok(if self.scheme == Scheme::Inline { connection } else { connection.without_cipher() })
    }

    /// The sending application. Returns a value for each metric and message, in seconds.
    fn write(
        &self,
        out: &Sender<Chunk>,
        free_buffers: &Receiver<Vec<u8>>,
        deliveries: &Receiver<Delivery>,
    ) -> Result<Vec<[f64; 3]>> {
        let (mut samples, mut until) = (Vec::new(), None);
        for number in 0.. {
            // The worker sends the first buffer once its socket is ready.
            let mut bytes = free_buffers.recv()?;
            if Instant::now() > *until.get_or_insert(Instant::now() + self.sides[0].trial.time) {
                break;
            }
            bytes.clear();
            Pattern::write(&mut bytes, self.size as u64)?;
            let (cpu, start, chunk) =
                (thread_seconds(), Instant::now(), Chunk { number, start_offset: 0, bytes });
            out.send(if self.scheme == Scheme::Host {
                self.apply_cipher(0, chunk)?
            } else {
                chunk
            })?;
            let mut arrivals = std::iter::from_fn(|| deliveries.recv_timeout(LOSS_TIMEOUT).ok());
            if let Some(delivery) = arrivals.find(|delivery| delivery.number == number) {
                let [first, last] = delivery.times.map(|time| (time - start).as_secs_f64());
                samples.push([first, last, thread_seconds() - cpu + delivery.cpu]);
            }
        }
        Ok(samples)
    }

    /// The sending worker.
    fn transmit(&self, chunks: &Receiver<Chunk>, free_buffers: &Sender<Vec<u8>>) -> Result<()> {
        let mut connection = self.connection(0)?;
        free_buffers.send(Vec::with_capacity(self.wire_size()))?;
        for Chunk { bytes, .. } in chunks {
            connection.send(&bytes)?;
            connection.flush()?;
            let _ = free_buffers.send(bytes);
        }
        Ok(())
    }

    /// The receiving worker. Passes on whole messages, or in the inline scheme each batch of
    /// packets, since those are already authenticated.
    fn receive(&self, out: &Sender<Chunk>, free_buffers: &Receiver<Vec<u8>>) -> Result<()> {
        let (mut connection, size) = (self.connection(1)?, self.wire_size());
        let mut held = Chunk { number: 0, start_offset: 0, bytes: Vec::new() };
        while !self.sides[1].is_stopped() {
            connection.receive(|offset, bytes| {
                let (number, start_offset) =
                    (offset / size as u64, (offset % size as u64) as usize);
                if (number, start_offset) != (held.number, held.start_offset + held.bytes.len()) {
                    (held.number, held.start_offset) = (number, start_offset);
                    held.bytes.clear();
                }
                held.bytes.extend_from_slice(bytes);
                Ok(())
            })?;
            if held.bytes.len() == size || self.scheme == Scheme::Inline && !held.bytes.is_empty() {
                let mut bytes = free_buffers.try_recv().unwrap_or_default();
                bytes.clear();
                let next = Chunk {
                    number: held.number,
                    start_offset: held.start_offset + held.bytes.len(),
                    bytes,
                };
                let _ = out.send(std::mem::replace(&mut held, next));
            }
        }
        Ok(())
    }

    /// The receiving application, which checks every byte.
    fn read(
        &self,
        chunks: &Receiver<Chunk>,
        free_buffers: &Sender<Vec<u8>>,
        deliveries: &Sender<Delivery>,
    ) -> Result<()> {
        let (mut first, mut total, mut cpu) = (Instant::now(), 0, thread_seconds());
        for chunk in chunks {
            let Chunk { number, start_offset, bytes } =
                if self.scheme == Scheme::Host { self.apply_cipher(1, chunk)? } else { chunk };
            let now = Instant::now();
            (first, total) =
                if start_offset == 0 { (now, bytes.len()) } else { (first, total + bytes.len()) };
            Pattern::check(start_offset as u64, &bytes)?;
            if total == self.size && start_offset + bytes.len() == self.size {
                let before = std::mem::replace(&mut cpu, thread_seconds());
                let _ =
                    deliveries.send(Delivery { number, times: [first, now], cpu: cpu - before });
            }
            let _ = free_buffers.send(bytes);
        }
        Ok(())
    }
}
