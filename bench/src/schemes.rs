//! `schemes`: three places to encrypt a message, on the same bare AF_XDP wire.
//!
//! Each node has an application thread, and a worker that moves packets. One message is under way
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
use crate::report::Figure;
use crate::systems::floor::Floor;
use crate::systems::sealed::{Sealed, key, nonce};
use crate::systems::{Kind, System, Tuning};
use crate::testbed::Testbed;
use crate::trial::{Shared, Side, Trial, join};
use crate::workload::{Pipe, Workload};

const SIZES: [(&str, usize); 4] =
    [("1KiB", 1 << 10), ("16KiB", 16 << 10), ("256KiB", 256 << 10), ("4MiB", 4 << 20)];
const METRICS: [&str; 3] = ["first_byte_us", "last_byte_us", "app_cpu_us"];

/// Nothing is resent, so a message that takes this long has lost a packet.
const LOST: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scheme {
    /// The application seals and opens whole messages.
    Host,
    /// Another thread does.
    Coprocessor,
    /// The worker does, packet by packet.
    Inline,
}

/// Bytes of one message. Its buffer comes back for reuse, so that no page fault is timed.
struct Parcel {
    number: u64,
    /// Where they start in the message.
    at: usize,
    bytes: Vec<u8>,
}

/// When the receiver had a message's first and last bytes, and the CPU seconds that it took.
struct Receipt {
    number: u64,
    times: [Instant; 2],
    cpu: f64,
}

struct Run<'a> {
    scheme: Scheme,
    size: usize,
    key: LessSafeKey,
    sides: [Side<'a>; 2],
}

pub(crate) fn measure(
    testbed: &mut Testbed,
    scenario: Scenario,
    selection: &Selection,
    effort: Effort,
) -> Result<Vec<Figure>> {
    let name = |scheme: Scheme| format!("{scheme:?}").to_lowercase();
    let mut schemes = vec![Scheme::Host, Scheme::Coprocessor, Scheme::Inline];
    schemes.retain(|&scheme| selection.has_system(&name(scheme)));
    let mut tuning = Tuning::default();
    tuning.threaded_napi = true;
    let system = System { kind: Kind::Floor, offload: false };
    let trial =
        &Trial { system, tuning, mtu: 1500, workload: Workload::Bulk, time: effort.round / 2 };
    let (cores, mut figures) = (testbed.cores, Vec::new());
    let lab = testbed.lab(trial.wiring())?;
    for (case, size) in SIZES.into_iter().filter(|(case, _)| selection.has_case(case)) {
        let rounds = effort.alternate(scenario, case, &schemes, |&scheme| {
            let shared = &Shared::default();
            let sides =
                [0, 1].map(|node| Side { node, core: Some(cores[node]), lab, trial, shared });
            Run { scheme, size, key: key()?, sides }.run().context(name(scheme))
        })?;
        for (&scheme, rounds) in schemes.iter().zip(rounds) {
            figures.extend(Figure::all(scenario, case, &name(scheme), &METRICS, &rounds, ""));
        }
    }
    Ok(figures)
}

impl Run<'_> {
    /// Returns each metric's median over the messages.
    fn run(&self) -> Result<Vec<f64>> {
        let ((receipts, delivered), [(sent, to_refill), (read, to_reuse)]) =
            (channel(), [channel(), channel()]);
        let mut samples = thread::scope(|scope| {
            let (to_worker, outbound) = channel();
            let (to_reader, inbound) = channel();
            let mut helpers = Vec::new();
            let mut cipher = |node, next: Sender<Parcel>| {
                if self.scheme != Scheme::Coprocessor {
                    return next;
                }
                let (to_cipher, batches) = channel();
                helpers.push(self.spawn(scope, node, move || {
                    batches
                        .iter()
                        .try_for_each(|parcel| Ok(next.send(self.apply_cipher(node, parcel)?)?))
                }));
                to_cipher
            };
            let (to_worker, to_reader) = (cipher(0, to_worker), cipher(1, to_reader));
            helpers.push(self.spawn(scope, 0, move || self.transmit(&outbound, &sent)));
            helpers.push(self.spawn(scope, 1, move || self.receive(&to_reader, &to_reuse)));
            helpers.push(self.spawn(scope, 1, move || self.read(&inbound, &read, &receipts)));
            let samples =
                join(self.spawn(scope, 0, move || self.write(&to_worker, &to_refill, &delivered)));
            self.sides[0].shared.stopped.store(true, Relaxed);
            helpers.into_iter().try_for_each(join).and(samples)
        })?;
        ensure!(!samples.is_empty(), "no message arrived whole");
        let median = |metric: usize| {
            samples.sort_by(|one, other| one[metric].total_cmp(&other[metric]));
            samples[samples.len() / 2][metric] * 1e6
        };
        Ok((0..METRICS.len()).map(median).collect())
    }

    fn spawn<'s, T: Send + 's>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        node: usize,
        work: impl FnOnce() -> Result<T> + Send + 's,
    ) -> thread::ScopedJoinHandle<'s, Result<T>> {
        scope.spawn(move || self.sides[node].enter().and_then(|()| work()))
    }

    /// Bytes of a message on the wire.
    fn wire_size(&self) -> usize {
        self.size + if self.scheme == Scheme::Inline { 0 } else { AES_256_GCM.tag_len() }
    }

    /// Node 0 seals a whole message, and node 1 opens it.
    fn apply_cipher(&self, node: usize, mut parcel: Parcel) -> Result<Parcel> {
        let (key, nonce) = (&self.key, nonce(0, parcel.number.to_be_bytes()));
        let outcome = match node {
            0 => key.seal_in_place_append_tag(nonce, Aad::empty(), &mut parcel.bytes),
            _ => key.open_in_place(nonce, Aad::empty(), &mut parcel.bytes).map(drop),
        };
        parcel.bytes.truncate(if node == 0 { usize::MAX } else { self.size });
        outcome.map(|()| parcel).or(Err(anyhow!("a message did not open")))
    }

    fn pipe(&self, node: usize) -> Result<Sealed<'_, Floor>> {
        let pipe = Sealed::new(&self.sides[node], Floor::open(&self.sides[node])?)?;
        Ok(if self.scheme == Scheme::Inline { pipe } else { pipe.without_cipher() })
    }

    /// The sending application. Returns a value for each metric and message, in seconds.
    fn write(
        &self,
        out: &Sender<Parcel>,
        spare: &Receiver<Vec<u8>>,
        receipts: &Receiver<Receipt>,
    ) -> Result<Vec<[f64; 3]>> {
        let (mut samples, mut until) = (Vec::new(), None);
        for number in 0.. {
            // The worker lends the first buffer when the wire is ready.
            let mut bytes = spare.recv()?;
            if Instant::now() > *until.get_or_insert(Instant::now() + self.sides[0].trial.time) {
                break;
            }
            bytes.clear();
            Pattern::write(&mut bytes, self.size as u64)?;
            let (cpu, start, parcel) =
                (thread_seconds(), Instant::now(), Parcel { number, at: 0, bytes });
            out.send(if self.scheme == Scheme::Host {
                self.apply_cipher(0, parcel)?
            } else {
                parcel
            })?;
            let mut arrivals = std::iter::from_fn(|| receipts.recv_timeout(LOST).ok());
            if let Some(receipt) = arrivals.find(|receipt| receipt.number == number) {
                let [first, last] = receipt.times.map(|time| (time - start).as_secs_f64());
                samples.push([first, last, thread_seconds() - cpu + receipt.cpu]);
            }
        }
        Ok(samples)
    }

    fn transmit(&self, batches: &Receiver<Parcel>, spare: &Sender<Vec<u8>>) -> Result<()> {
        let mut pipe = self.pipe(0)?;
        spare.send(Vec::with_capacity(self.wire_size()))?;
        for Parcel { bytes, .. } in batches {
            pipe.send(&bytes)?;
            pipe.flush()?;
            let _ = spare.send(bytes);
        }
        Ok(())
    }

    /// Passes on whole messages, or each batch of packets if those are authenticated already.
    fn receive(&self, out: &Sender<Parcel>, spare: &Receiver<Vec<u8>>) -> Result<()> {
        let (mut pipe, size) = (self.pipe(1)?, self.wire_size());
        let mut held = Parcel { number: 0, at: 0, bytes: Vec::new() };
        while !self.sides[1].is_stopped() {
            pipe.receive(|offset, bytes| {
                let (number, at) = (offset / size as u64, (offset % size as u64) as usize);
                if (number, at) != (held.number, held.at + held.bytes.len()) {
                    (held.number, held.at) = (number, at);
                    held.bytes.clear();
                }
                held.bytes.extend_from_slice(bytes);
                Ok(())
            })?;
            if held.bytes.len() == size || self.scheme == Scheme::Inline && !held.bytes.is_empty() {
                let mut bytes = spare.try_recv().unwrap_or_default();
                bytes.clear();
                let next = Parcel { number: held.number, at: held.at + held.bytes.len(), bytes };
                let _ = out.send(std::mem::replace(&mut held, next));
            }
        }
        Ok(())
    }

    /// The receiving application, which checks every byte.
    fn read(
        &self,
        batches: &Receiver<Parcel>,
        spare: &Sender<Vec<u8>>,
        receipts: &Sender<Receipt>,
    ) -> Result<()> {
        let (mut first, mut total, mut cpu) = (Instant::now(), 0, thread_seconds());
        for parcel in batches {
            let Parcel { number, at, bytes } =
                if self.scheme == Scheme::Host { self.apply_cipher(1, parcel)? } else { parcel };
            let now = Instant::now();
            (first, total) =
                if at == 0 { (now, bytes.len()) } else { (first, total + bytes.len()) };
            Pattern::check(at as u64, &bytes)?;
            if total == self.size && at + bytes.len() == self.size {
                let before = std::mem::replace(&mut cpu, thread_seconds());
                let _ = receipts.send(Receipt { number, times: [first, now], cpu: cpu - before });
            }
            let _ = spare.send(bytes);
        }
        Ok(())
    }
}
