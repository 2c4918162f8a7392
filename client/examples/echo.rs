//! `echo PORT`: sends every message back, with a thread for each channel.

use std::error::Error;
use std::io;
use std::time::Duration;

fn main() -> Result<(), Box<dyn Error>> {
    let port = std::env::args().nth(1).ok_or("usage: echo PORT")?.parse()?;
    let listener = senic::Client::default().listen(port)?;
    loop {
        let channel = listener.accept()?;
        std::thread::spawn(|| serve(channel).unwrap_or_else(|error| eprintln!("{error}")));
    }
}

fn serve(mut channel: senic::Channel) -> io::Result<()> {
    channel.set_timeout(Some(Duration::from_secs(60)));
    let mut message = Vec::new();
    while channel.recv(&mut message)? {
        channel.send(&message)?;
    }
    channel.finish()
}
