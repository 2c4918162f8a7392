//! `async_echo PORT`: sends every byte back, with a task for each channel.

use std::error::Error;
use std::io;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let port = std::env::args().nth(1).ok_or("usage: async_echo PORT")?.parse()?;
    let mut listener = senic::tokio::Listener::new(senic::Client::default().listen(port)?)?;
    loop {
        let channel = listener.accept().await?;
        tokio::spawn(async { serve(channel).await.unwrap_or_else(|error| eprintln!("{error}")) });
    }
}

async fn serve(channel: senic::tokio::Channel) -> io::Result<()> {
    let (mut reader, mut writer) = channel.split();
    tokio::io::copy(&mut reader, &mut writer).await?;
    writer.finish().await
}
