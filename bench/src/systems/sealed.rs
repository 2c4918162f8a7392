//! AES-GCM on bare packets, with one copy on each side and no protocol: what `floor` and `udp`
//! share.
//!
//! Nothing is acknowledged or resent. So that an overrun receiver does not spoil the figure, the
//! sender reads how far that has come from shared memory, which no real system could.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::trial::Side;
use crate::workload::Pipe;

/// A packet's number and its offset in the stream.
const HEADER: usize = 16;
const TAG: usize = 16;

/// A sender that has waited this long for the receiver takes the rest for lost.
const STALL: Duration = Duration::from_millis(2);

/// A way to move UDP payloads.
pub(crate) trait Wire {
    /// Packets that may be under way.
    fn window(&self) -> u64;

    /// Queues a packet of `len` bytes, and sends the queue when it is a whole batch.
    fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    fn flush(&mut self) -> Result<()>;

    /// Delivers the packets that wait, and returns whether there were any.
    fn poll(&mut self, deliver: impl FnMut(&mut [u8]) -> Result<()>) -> Result<bool>;

    /// Sleeps until a packet comes, or briefly.
    fn sleep(&mut self) -> Result<()>;
}

pub(crate) struct Sealed<'a, W> {
    wire: W,
    side: &'a Side<'a>,
    /// Without one, packets go as they are.
    key: Option<LessSafeKey>,
    payload: usize,
    packets: u64,
    offset: u64,
    /// The packet number at which to look at the receiver again.
    limit: u64,
    copy: Vec<u8>,
}

impl<'a, W: Wire> Sealed<'a, W> {
    pub(crate) fn new(side: &'a Side, wire: W) -> Result<Self> {
        let (key, payload) = (Some(key()?), side.trial.mtu - 20 - 8 - HEADER - TAG);
        side.meet()?;
        Ok(Self {
            wire,
            side,
            key,
            payload,
            packets: 0,
            offset: 0,
            limit: 0,
            copy: vec![0; payload],
        })
    }

    pub(crate) fn without_cipher(self) -> Self {
        Self { key: None, ..self }
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.wire.flush()
    }

    fn wait_for_receiver(&mut self) -> Result<()> {
        let (seen, window) = (&self.side.shared.seen[1 - self.side.node].0, self.wire.window());
        let mut start = None;
        loop {
            self.limit = seen.load(Relaxed) + window;
            if self.limit > self.packets {
                return Ok(());
            }
            self.wire.flush()?;
            if start.get_or_insert_with(Instant::now).elapsed() > STALL {
                self.limit = self.packets + 1;
                return Ok(());
            }
            self.side.relax();
        }
    }
}

/// For measuring. It protects nothing.
pub(crate) fn key() -> Result<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, &[7; 32]).map(LessSafeKey::new).or(Err(anyhow!("a bad key")))
}

/// `aes`: node 1 seals one packet's payload over and over, and node 0 rests.
pub(super) fn alone(side: &Side) -> Result<Vec<f64>> {
    let (key, mut body) = (key()?, vec![0; side.trial.mtu - 20 - 8 - HEADER - TAG]);
    for number in (1_u64..).take_while(|_| !side.is_stopped()) {
        if side.node == 0 {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        }
        let (nonce, header) = (nonce(0, number.to_be_bytes()), Aad::from([0; HEADER]));
        let _ = std::hint::black_box(key.seal_in_place_separate_tag(nonce, header, &mut body));
        side.shared.goodput.0.store(number * body.len() as u64, Relaxed);
    }
    Ok(Vec::new())
}

pub(crate) fn nonce(sender: usize, number: [u8; 8]) -> Nonce {
    let mut bytes = [sender as u8; 12];
    bytes[4..].copy_from_slice(&number);
    Nonce::assume_unique_for_key(bytes)
}

impl<W: Wire> Pipe for Sealed<'_, W> {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(self.payload) {
            if self.packets >= self.limit {
                self.wait_for_receiver()?;
            }
            self.wire.push(HEADER + piece.len() + TAG, |packet| {
                let (header, rest) = packet.split_at_mut(HEADER);
                let (body, tag) = rest.split_at_mut(piece.len());
                header.copy_from_slice(
                    [self.packets, self.offset].map(u64::to_be_bytes).as_flattened(),
                );
                body.copy_from_slice(piece);
                let nonce = nonce(self.side.node, self.packets.to_be_bytes());
                if let Some(key) = &self.key
                    && let Ok(computed) =
                        key.seal_in_place_separate_tag(nonce, Aad::from(header), body)
                {
                    tag.copy_from_slice(computed.as_ref());
                }
            })?;
            self.packets += 1;
            self.offset += piece.len() as u64;
        }
        Ok(())
    }

    fn receive(&mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        self.wire.flush()?;
        let (side, mut seen) = (self.side, None);
        let mut open = |packet: &mut [u8]| {
            // What does not open is a straggler from an earlier trial of another system.
            let Some((header, sealed)) = packet.split_first_chunk_mut::<HEADER>() else {
                return Ok(());
            };
            let ([number, offset], _) = header.as_chunks() else { return Ok(()) };
            let nonce = nonce(1 - side.node, *number);
            let body = match &self.key {
                Some(key) => key.open_in_place(nonce, Aad::from(&*header), sealed).ok(),
                None => sealed.split_last_chunk_mut::<TAG>().map(|(body, _)| body),
            };
            let Some(body) = body else { return Ok(()) };
            seen = Some(u64::from_be_bytes(*number) + 1);
            let copy = &mut self.copy[..body.len()];
            copy.copy_from_slice(body);
            take(u64::from_be_bytes(*offset), copy)
        };
        while !self.wire.poll(&mut open)? && !side.is_stopped() {
            if side.spins() { side.relax() } else { self.wire.sleep()? }
        }
        seen.inspect(|&seen| side.shared.seen[side.node].0.store(seen, Relaxed));
        Ok(())
    }
}
