//! The system `tcp-tls`: TLS 1.3 over kernel TCP, by rustls, and with AES-256-GCM as in senic.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use rustls::pki_types::PrivateKeyDer;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};
use senic_lab::Pattern;

use super::tcp::Stream;
use crate::trial::Side;
use crate::workload;

const SERVER_NAME: &str = "b";

/// One end of a TLS connection.
pub(super) struct Tls<'a> {
    connection: Connection,
    /// The TCP stream, buffered because rustls reads a few KB at a time, which would cost a system
    /// call each.
    stream: BufReader<Stream<'a>>,
    /// Bytes of plaintext received so far, which is the stream offset of the next byte.
    received: u64,
}

impl<'a> Tls<'a> {
    pub(super) fn new(side: &Side, mut stream: Stream<'a>) -> Result<Self> {
        #[allow(deprecated, reason = "the key exchange is not measured")]
        let (suite, provider) = match side.trial.tuning.aws_lc {
            true => {
                (aws_lc_rs::cipher_suite::TLS13_AES_256_GCM_SHA384, aws_lc_rs::default_provider())
            }
            false => (ring::cipher_suite::TLS13_AES_256_GCM_SHA384, ring::default_provider()),
        };
        let (cipher_suites, kx_groups) = (vec![suite], vec![ring::kx_group::X25519]);
        let provider = Arc::new(CryptoProvider { cipher_suites, kx_groups, ..provider });
        let mut connection: Connection = if side.node == 0 {
            let (mut roots, mut len) = (RootCertStore::empty(), [0; 2]);
            stream.read_exact(&mut len)?;
            let mut certificate = vec![0; u16::from_be_bytes(len).into()];
            stream.read_exact(&mut certificate)?;
            roots.add(certificate.into())?;
            let config =
                ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
            let config = config.with_root_certificates(roots).with_no_client_auth();
            ClientConnection::new(config.into(), SERVER_NAME.try_into()?)?.into()
        } else {
            // The server sends its self-signed certificate first, and the client trusts it. That is
            // safe here because only speed is measured.
            let server = rcgen::generate_simple_self_signed([SERVER_NAME.into()])?;
            stream.write_all(&(server.cert.der().len() as u16).to_be_bytes())?;
            stream.write_all(server.cert.der())?;
            let key = PrivateKeyDer::Pkcs8(server.signing_key.serialize_der().into());
            let config =
                ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
            let config = config
                .with_no_client_auth()
                .with_single_cert(vec![server.cert.der().clone()], key)?;
            ServerConnection::new(config.into())?.into()
        };
        connection.set_buffer_limit(None);
        connection.complete_io(&mut stream)?;
        Ok(Self {
            connection,
            stream: BufReader::with_capacity(Pattern::LONGEST, stream),
            received: 0,
        })
    }
}

impl workload::Connection for Tls<'_> {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.connection.writer().write_all(bytes)?;
        while self.connection.wants_write() {
            self.connection.write_tls(self.stream.get_mut())?;
        }
        Ok(())
    }

    fn receive(&mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut reader = self.connection.reader();
        match reader.fill_buf() {
            Ok(bytes) => {
                take(self.received, bytes)?;
                let len = bytes.len();
                self.received += len as u64;
                reader.consume(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                ensure!(
                    self.connection.read_tls(&mut self.stream)? > 0,
                    "the connection has closed"
                );
                self.connection.process_new_packets()?;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
