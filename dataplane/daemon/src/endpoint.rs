//! The HTTP endpoint that Prometheus scrapes. Only `GET /metrics` is served. A client occupies one
//! of a few threads, for a bounded time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use senic_ipc::control::{Connection, Request, read_document};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockRef, Socket, Type};

use crate::metrics;
use crate::socket::accept_one;

/// How many HTTP clients are served at once.
const THREADS: usize = 4;

/// How long a client may take to send its request, and then again to read the response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The longest request line and headers that are accepted.
const MAX_REQUEST_BYTES: usize = 8 << 10;

/// How long a rendered page is reused, so that a flood of scrapes cannot keep the control thread
/// busy.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);

/// The latest page of metrics and when it was rendered; `None` before the first scrape.
type PageCache = Mutex<Option<(Instant, Arc<str>)>>;

/// The listening socket of the metrics endpoint.
pub(crate) struct Endpoint {
    /// The configured address.
    address: SocketAddr,
    listener: TcpListener,
}

impl Endpoint {
    /// Uses the running daemon's listener, `inherited`, if that has this address, and otherwise binds one.
    pub(crate) fn open(
        address: SocketAddr,
        inherited: Option<(SocketAddr, OwnedFd)>,
    ) -> anyhow::Result<Self> {
        let listener = match inherited {
            Some((old, listener)) if old == address => Ok(listener.into()),
            Some((old, listener)) if old.port() == address.port() => {
                bind_beside(&listener, address)
            }
            _ => TcpListener::bind(address),
        };
        let listener = listener.with_context(|| format!("metrics: cannot bind {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(Self { address, listener })
    }

    /// The listener and its address, for the next daemon.
    pub(crate) fn duplicate(&self) -> io::Result<(SocketAddr, OwnedFd)> {
        Ok((self.address, self.listener.try_clone()?.into()))
    }

    /// Serves scrapes on threads that end with the process. `add_client` hands the engine a control
    /// connection, over which the endpoint asks for the status like any client.
    pub(crate) fn serve(
        self,
        accept_lock: Arc<RwLock<()>>,
        add_client: impl Fn(Connection) + Clone + Send + 'static,
    ) -> io::Result<()> {
        let shared = Arc::new((self.listener, accept_lock, PageCache::default()));
        for _ in 0..THREADS {
            let (shared, add_client) = (shared.clone(), add_client.clone());
            let accept = move || {
                let (listener, accept_lock, cache) = &*shared;
                loop {
                    if let Some((client, _)) =
                        accept_one(listener, accept_lock, || listener.accept())
                    {
                        let _ = respond(client, || page(cache, &add_client));
                    }
                }
            };
            thread::Builder::new().name("senic-metrics".into()).spawn(accept)?;
        }
        Ok(())
    }
}

/// Listens on `address` although `old` still does so on the same port, perhaps for all addresses.
fn bind_beside(old: &OwnedFd, address: SocketAddr) -> io::Result<TcpListener> {
    let new = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    let share_port =
        |share| SockRef::from(old).set_reuse_port(share).and(new.set_reuse_port(share));
    new.set_reuse_address(true)?;
    let bound =
        share_port(true).and_then(|()| new.bind(&address.into())).and_then(|()| new.listen(128));
    share_port(false).and(bound).map(|()| new.into())
}

/// Returns the cached page, or renders a new one if the cached page has expired.
fn page(cache: &PageCache, add_client: &impl Fn(Connection)) -> io::Result<Arc<str>> {
    let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, text)) = cache.as_ref().filter(|(made, _)| made.elapsed() < CACHE_LIFETIME) {
        return Ok(text.clone());
    }
    let status = query_engine(add_client, &Request::Status)?;
    let latency = query_engine(add_client, &Request::LatencyTotals)?;
    let text = metrics::render(&status, &latency).map_err(io::Error::other)?;
    Ok(cache.insert((Instant::now(), text.into())).1.clone())
}

/// Sends one request to the engine on a new connection, and parses the document that it returns.
fn query_engine<T: DeserializeOwned>(
    add_client: &impl Fn(Connection),
    request: &Request,
) -> io::Result<T> {
    let (ours, theirs) = Connection::pair()?;
    ours.ask(request)?;
    add_client(theirs);
    read_document(ours.reply()?.1.pop().ok_or(io::ErrorKind::InvalidData)?)
}

/// Reads one HTTP request, writes the response, and closes the connection.
fn respond(client: TcpStream, page: impl FnOnce() -> io::Result<Arc<str>>) -> io::Result<()> {
    let (status, body) = match read_request(DeadlineStream::new(&client))? {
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
    let mut client = DeadlineStream::new(&client);
    client.write_all(head.as_bytes()).and_then(|()| client.write_all(body.as_bytes()))
}

/// Reads a request, and returns whether it is `GET /metrics`. Returns `None` if the bytes are not
/// an HTTP request, or are too long.
fn read_request(mut client: impl Read) -> io::Result<Option<bool>> {
    let (mut bytes, mut len) = ([0; MAX_REQUEST_BYTES], 0);
    while let more @ 1.. = client.read(&mut bytes[len..])? {
        len += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(progress) if progress.is_complete() => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(Some((request.method, path) == (Some("GET"), Some("/metrics"))));
            }
            Ok(_) if len < MAX_REQUEST_BYTES => {}
            _ => break,
        }
    }
    Ok(None)
}

/// A TCP stream whose reads and writes must all finish by one deadline, so that a slow client
/// cannot hold a thread.
struct DeadlineStream<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> DeadlineStream<'a> {
    fn new(client: &'a TcpStream) -> Self {
        Self { stream: client, deadline: Instant::now() + CLIENT_TIMEOUT }
    }

    /// The timeout for the next read or write. After the deadline it is zero, which a socket
    /// refuses with an error, and that error ends the exchange.
    fn time_left(&self) -> Option<Duration> {
        Some(self.deadline.saturating_duration_since(Instant::now()))
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left()).and_then(|()| self.stream.read(into))
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left()).and_then(|()| self.stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
