//! Just enough HTTP for Prometheus. A client costs one of a few threads, for a bounded time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use senic_ipc::control::{Connection, Request, read_document};
use serde::de::DeserializeOwned;

use crate::metrics;
use crate::socket::ACCEPT_RETRY;

const THREADS: usize = 4;

/// For the request, and again for taking the answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Bytes in the longest request.
const MAX_REQUEST: usize = 8 << 10;

/// How long a page is served again. So no flood of scrapes can keep the control thread busy.
const FRESH: Duration = Duration::from_secs(1);

/// The last one, and when it was made.
type Page = Mutex<Option<(Instant, Arc<str>)>>;

pub(crate) struct Endpoint(TcpListener);

impl Endpoint {
    pub(crate) fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        TcpListener::bind(address)
            .map(Self)
            .with_context(|| format!("metrics: cannot bind {address}"))
    }

    /// Asks the engine by way of `admit`, on threads that end with the process.
    pub(crate) fn serve(
        self,
        admit: impl Fn(Connection) + Clone + Send + 'static,
    ) -> io::Result<()> {
        let shared = Arc::new((self.0, Page::default()));
        for _ in 0..THREADS {
            let (shared, admit) = (shared.clone(), admit.clone());
            let accept = move || {
                for client in shared.0.incoming() {
                    match client {
                        Ok(client) => _ = answer(client, || page(&shared.1, &admit)),
                        Err(_) => thread::sleep(ACCEPT_RETRY),
                    }
                }
            };
            thread::Builder::new().name("senic-metrics".into()).spawn(accept)?;
        }
        Ok(())
    }
}

fn page(last: &Page, admit: &impl Fn(Connection)) -> io::Result<Arc<str>> {
    let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, text)) = last.as_ref().filter(|(made, _)| made.elapsed() < FRESH) {
        return Ok(text.clone());
    }
    let text =
        metrics::render(&ask(admit, &Request::Status)?, &ask(admit, &Request::LatencyTotals)?);
    Ok(last.insert((Instant::now(), text.into())).1.clone())
}

fn ask<T: DeserializeOwned>(admit: &impl Fn(Connection), request: &Request) -> io::Result<T> {
    let (ours, theirs) = Connection::pair()?;
    ours.ask(request)?;
    admit(theirs);
    read_document(ours.reply()?.1.pop().ok_or(io::ErrorKind::InvalidData)?)
}

fn answer(client: TcpStream, page: impl FnOnce() -> io::Result<Arc<str>>) -> io::Result<()> {
    let (status, body) = match wants_metrics(Timed::new(&client))? {
        Some(true) => match page() {
            Ok(text) => ("200 OK", text),
            Err(error) => ("503 Service Unavailable", format!("{error}\n").into()),
        },
        Some(false) => ("404 Not Found", "senicd serves only GET /metrics\n".into()),
        None => ("400 Bad Request", "expected an HTTP request of up to 8 KiB\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
        Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let mut client = Timed::new(&client);
    client.write_all(head.as_bytes()).and_then(|()| client.write_all(body.as_bytes()))
}

/// None if it is no request at all.
fn wants_metrics(mut client: impl Read) -> io::Result<Option<bool>> {
    let (mut bytes, mut len) = ([0; MAX_REQUEST], 0);
    while let more @ 1.. = client.read(&mut bytes[len..])? {
        len += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(progress) if progress.is_complete() => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(Some((request.method, path) == (Some("GET"), Some("/metrics"))));
            }
            Ok(_) if len < MAX_REQUEST => {}
            _ => break,
        }
    }
    Ok(None)
}

/// All of its reads and writes together have one deadline.
struct Timed<'a>(&'a TcpStream, Instant);

impl<'a> Timed<'a> {
    fn new(client: &'a TcpStream) -> Self {
        Self(client, Instant::now() + PATIENCE)
    }

    /// A socket refuses a timeout of zero, which ends the exchange.
    fn left(&self) -> Option<Duration> {
        Some(self.1.saturating_duration_since(Instant::now()))
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(self.left()).and_then(|()| self.0.read(into))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(self.left()).and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
