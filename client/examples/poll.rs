//! `poll PEER PORT`: sends 20 MB to an echo server while it reads them back, on one thread.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};

use rustix::event::{PollFd, PollFlags, poll};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, peer, port] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: poll PEER PORT".into());
    };
    let mut channel = senic::Client::default().connect(peer, port.parse()?)?;
    channel.set_nonblocking(true);
    let (mut reader, mut writer) = channel.split();
    let bytes = Vec::from_iter((0..20_000_000).map(|index| (index % 251) as u8));
    let (mut unsent, mut echo) = (&bytes[..], Vec::new());

    while unless_blocked(reader.read_to_end(&mut echo))?.is_none() {
        if let Some(len) = unless_blocked(writer.write(unsent))? {
            unsent = &unsent[len..];
        }
        if unsent.is_empty() {
            writer.shutdown()?;
        }
        // Both descriptors, even the writer's, signal by becoming readable.
        let mut poll_fds = [reader.descriptor()?, writer.descriptor()?]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut poll_fds[..if unsent.is_empty() { 1 } else { 2 }], None)?;
    }
    println!("{} bytes came back {}", echo.len(), if echo == bytes { "intact" } else { "changed" });
    Ok(())
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
