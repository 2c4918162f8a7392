//! A rail on loopback that can be cut without privilege: two nodes talk by way of a relay.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;

pub(crate) struct Relay {
    /// The threads end when this is the last of its kind.
    cut: Arc<AtomicBool>,
}

impl Relay {
    /// Each node is really at its address in `real`, and known to the other by that in `fronts`.
    pub(crate) fn start(real: [SocketAddr; 2], fronts: [SocketAddr; 2]) -> Result<Self> {
        let cut = Arc::new(AtomicBool::new(false));
        let sockets = [UdpSocket::bind(fronts[0])?, UdpSocket::bind(fronts[1])?];
        for (from, to) in [(0, 1), (1, 0)] {
            let (inlet, outlet) = (sockets[to].try_clone()?, sockets[from].try_clone()?);
            inlet.set_read_timeout(Some(Duration::from_millis(100)))?;
            let (cut, mut packet) = (Arc::downgrade(&cut), vec![0; 1 << 16]);
            std::thread::spawn(move || {
                while let Some(cut) = cut.upgrade().map(|cut| cut.load(Relaxed)) {
                    if let Ok((len, source)) = inlet.recv_from(&mut packet)
                        && source == real[from]
                        && !cut
                    {
                        let _ = outlet.send_to(&packet[..len], real[to]);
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
