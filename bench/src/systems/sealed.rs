//! AES-GCM on bare packets, with one copy on each side and no protocol. The systems `floor` and
//! `udp` share this code.
//!
//! Nothing is acknowledged or resent. To avoid overrunning the receiver, which would spoil the
//! result, the sender reads the receiver's progress from shared memory. No real system could do
//! that.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::trial::Side;
use crate::workload::Connection;

/// The length of a packet's header, which holds the packet's number and its offset in the stream.
const HEADER_BYTES: usize = 16;
/// The length of AES-GCM's authentication tag.
const TAG_BYTES: usize = 16;

/// A sender that has waited this long for the receiver assumes that the packets in flight are lost.
const STALL_TIMEOUT: Duration = Duration::from_millis(2);

/// A way to move UDP payloads.
pub(crate) trait PacketIo {
    /// How many packets may be in flight.
    fn window(&self) -> u64;

    /// Queues a packet of `len` bytes, and sends the queue when it is a whole batch.
    fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    /// Sends all queued packets.
    fn flush(&mut self) -> Result<()>;

    /// Delivers the packets that wait, and returns whether there were any.
    fn poll(&mut self, deliver: impl FnMut(&mut [u8]) -> Result<()>) -> Result<bool>;

    /// Sleeps until a packet comes, or briefly.
    fn sleep(&mut self) -> Result<()>;
}

/// One end of a byte stream that is cut into packets, each encrypted (sealed) on its own.
pub(crate) struct Sealed<'a, W> {
    io: W,
    side: &'a Side<'a>,
    /// The key for both directions; `None` if packets are sent unencrypted.
    key: Option<LessSafeKey>,
    /// Stream bytes in a full packet.
    payload: usize,
    /// How many packets have been sent, which is also the next packet's number.
    packets: u64,
    /// The stream offset of the next byte to send.
    offset: u64,
    /// The packet number at which the sender must read the receiver's progress again.
    limit: u64,
    /// The application's receive buffer, into which each packet's plaintext is copied.
    copy: Vec<u8>,
}

impl<'a, W: PacketIo> Sealed<'a, W> {
    pub(crate) fn new(side: &'a Side, io: W) -> Result<Self> {
        let (key, payload) = (Some(key()?), side.trial.mtu - 20 - 8 - HEADER_BYTES - TAG_BYTES);
        side.wait_for_other_side()?;
        Ok(Self { io, side, key, payload, packets: 0, offset: 0, limit: 0, copy: vec![0; payload] })
    }

    pub(crate) fn without_cipher(self) -> Self {
        Self { key: None, ..self }
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.io.flush()
    }

    /// Waits until the window has room for another packet, or until [`STALL_TIMEOUT`] has passed.
    fn wait_for_receiver(&mut self) -> Result<()> {
        let (packets_seen, window) =
            (&self.side.shared.packets_seen[1 - self.side.node].0, self.io.window());
        let mut start = None;
        loop {
            self.limit = packets_seen.load(Relaxed) + window;
            if self.limit > self.packets {
                return Ok(());
            }
            self.io.flush()?;
            if start.get_or_insert_with(Instant::now).elapsed() > STALL_TIMEOUT {
                self.limit = self.packets + 1;
                return Ok(());
            }
            self.side.spin_once();
        }
    }
}

/// Returns a fixed key, which serves only for measuring and protects nothing.
pub(crate) fn key() -> Result<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, &[7; 32]).map(LessSafeKey::new).or(Err(anyhow!("a bad key")))
}

/// Runs the system `aes`: node 1 seals one packet's payload over and over, and node 0 sleeps.
pub(super) fn cipher_only(side: &Side) -> Result<Vec<f64>> {
    let (key, mut body) = (key()?, vec![0; side.trial.mtu - 20 - 8 - HEADER_BYTES - TAG_BYTES]);
    for number in (1_u64..).take_while(|_| !side.is_stopped()) {
        if side.node == 0 {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        }
        let (nonce, header) = (nonce(0, number.to_be_bytes()), Aad::from([0; HEADER_BYTES]));
        let _ = std::hint::black_box(key.seal_in_place_separate_tag(nonce, header, &mut body));
        side.shared.goodput.0.store(number * body.len() as u64, Relaxed);
    }
    Ok(Vec::new())
}

/// Builds a nonce from the sending node's number and a packet or message number.
pub(crate) fn nonce(sender: usize, number: [u8; 8]) -> Nonce {
    let mut bytes = [sender as u8; 12];
    bytes[4..].copy_from_slice(&number);
    Nonce::assume_unique_for_key(bytes)
}

impl<W: PacketIo> Connection for Sealed<'_, W> {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(self.payload) {
            if self.packets >= self.limit {
                self.wait_for_receiver()?;
            }
            self.io.push(HEADER_BYTES + piece.len() + TAG_BYTES, |packet| {
                let (header, rest) = packet.split_at_mut(HEADER_BYTES);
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
        self.io.flush()?;
        let (side, mut packets_seen) = (self.side, None);
        let mut open = |packet: &mut [u8]| {
            // A packet that does not parse or decrypt is left over from an earlier trial of another
            // system, and is ignored.
            let Some((header, sealed)) = packet.split_first_chunk_mut::<HEADER_BYTES>() else {
                return Ok(());
            };
            let ([number, offset], _) = header.as_chunks() else { return Ok(()) };
            let nonce = nonce(1 - side.node, *number);
            let body = match &self.key {
                Some(key) => key.open_in_place(nonce, Aad::from(&*header), sealed).ok(),
                None => sealed.split_last_chunk_mut::<TAG_BYTES>().map(|(body, _)| body),
            };
            let Some(body) = body else { return Ok(()) };
            packets_seen = Some(u64::from_be_bytes(*number) + 1);
            let copy = &mut self.copy[..body.len()];
            copy.copy_from_slice(body);
            take(u64::from_be_bytes(*offset), copy)
        };
        while !self.io.poll(&mut open)? && !side.is_stopped() {
            if side.spins() { side.spin_once() } else { self.io.sleep()? }
        }
        packets_seen.inspect(|&packets_seen| {
            side.shared.packets_seen[side.node].0.store(packets_seen, Relaxed)
        });
        Ok(())
    }
}
