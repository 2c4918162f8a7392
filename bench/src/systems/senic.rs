//! senic with its default settings, embedded or through `senicd` on the application's own core.

use std::io::BufRead;

use anyhow::{Result, ensure};
use senic::{Channel, Client};
use senic_engine::Engine;
use senic_lab::Setup;

use super::PORT;
use crate::trial::Side;
use crate::workload::Pipe;

pub(super) fn embedded(side: &Side, backend: &'static str) -> Result<Vec<f64>> {
    let config = side.lab.config(side.node, &Setup::new(backend, ""));
    let engine = Engine::embed(side.lab.save_config(side.node, &config)?)?;
    run(side, &engine.client())
}

/// The daemon's other threads inherit this thread's core.
pub(super) fn daemon(side: &Side) -> Result<Vec<f64>> {
    let config = side.lab.config(side.node, &Setup::new("xdp", format!("cores = [{}]", side.core)));
    let mut daemon = side.lab.start(side.node, &config)?;
    let figures = run(side, &side.lab.nodes[side.node].client());
    daemon.stop().and(figures)
}

fn run(side: &Side, client: &Client) -> Result<Vec<f64>> {
    let listener = client.listen(PORT)?;
    side.meet()?;
    ensure!(!side.is_stopped(), "the other node has failed");
    let channel = if side.node == 0 { client.connect("b", PORT) } else { listener.accept() }?;
    side.trial.workload.run(side, &mut Senic { channel, received: 0 })
}

struct Senic {
    channel: Channel,
    received: u64,
}

impl Pipe for Senic {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.channel.send(bytes)?)
    }

    #[inline]
    fn receive(&mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let bytes = self.channel.fill_buf()?;
        take(self.received, bytes)?;
        let len = bytes.len();
        self.received += len as u64;
        self.channel.consume(len);
        Ok(())
    }
}
