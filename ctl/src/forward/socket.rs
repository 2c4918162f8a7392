//! A local stream socket: TCP or Unix.

use std::fmt;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::str::FromStr;

use socket2::Socket;

/// The address of a local stream socket.
#[derive(Clone)]
pub(crate) enum Address {
    /// `HOST:PORT`, which is resolved at each use.
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.rsplit_once(':') {
            _ if text.contains('/') => Ok(Self::Unix(text.into())),
            _ if text.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(format!("{}:{text}", Ipv4Addr::LOCALHOST)))
            }
            Some((_, port)) if port.parse::<u16>().is_ok() => Ok(Self::Tcp(text.into())),
            _ => Err("expected PORT, HOST:PORT, or a Unix socket's path with a / in it"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl Address {
    pub(super) fn connect(&self) -> io::Result<Socket> {
        match self {
            Self::Tcp(address) => TcpStream::connect(address).map(Socket::from),
            Self::Unix(path) => {
                UnixStream::connect(path).map(|stream| OwnedFd::from(stream).into())
            }
        }
    }

    /// Listens on the address. A Unix socket file on which nothing listens any more is replaced.
    pub(super) fn listen(&self) -> io::Result<Socket> {
        match self {
            Self::Tcp(address) => TcpListener::bind(address).map(Socket::from),
            Self::Unix(path) => {
                let is_socket =
                    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
                if is_socket
                    && self
                        .connect()
                        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                {
                    fs::remove_file(path)?;
                }
                UnixListener::bind(path).map(|listener| OwnedFd::from(listener).into())
            }
        }
    }
}
