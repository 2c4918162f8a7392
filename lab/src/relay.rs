//! A rail on loopback that can be cut without privilege, because the two nodes talk through a UDP
//! relay.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;

/// Forwards one rail's UDP packets between two nodes, with one thread for each direction.
pub(crate) struct Relay {
    /// While this is true, the relay drops every packet. The threads hold only weak references, and
    /// end when the relay is dropped.
    cut: Arc<AtomicBool>,
}

impl Relay {
    /// Starts a relay between nodes 0 and 1. Node `n` binds `node_addresses[n]`. The other node
    /// knows it as `relay_addresses[n]`, which the relay binds, as a NAT would.
    pub(crate) fn start(
        node_addresses: [SocketAddr; 2],
        relay_addresses: [SocketAddr; 2],
    ) -> Result<Self> {
        let cut = Arc::new(AtomicBool::new(false));
        let sockets = [UdpSocket::bind(relay_addresses[0])?, UdpSocket::bind(relay_addresses[1])?];
        for (from, to) in [(0, 1), (1, 0)] {
            let (rx_socket, tx_socket) = (sockets[to].try_clone()?, sockets[from].try_clone()?);
            rx_socket.set_read_timeout(Some(Duration::from_millis(100)))?;
            let (cut, mut packet) = (Arc::downgrade(&cut), vec![0; 1 << 16]);
            std::thread::spawn(move || {
                while let Some(cut) = cut.upgrade().map(|cut| cut.load(Relaxed)) {
                    if let Ok((len, source)) = rx_socket.recv_from(&mut packet)
                        && source == node_addresses[from]
                        && !cut
                    {
                        let _ = tx_socket.send_to(&packet[..len], node_addresses[to]);
                    }
                }
            });
        }
        Ok(Self { cut })
    }

    pub(crate) fn set_cut(&self, cut: bool) {
        self.cut.store(cut, Relaxed);
    }
}
