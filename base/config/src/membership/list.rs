//! The signed membership list: a peer file whose first two lines are comments, with a signature and
//! then the cluster's id and a serial. The signature covers everything after its own line.

use std::sync::Arc;

use senic_keymgr::{AdminKey, Signature};
use senic_wire::{ListId, Name, PublicKey};

use crate::source::MAX_FILE_BYTES;

/// The start of the first line. The format's version, a space and the signature follow.
const LABEL: &str = "# senic-signed-list-v";
const VERSION: &str = "1";

/// Precedes the text in the signed message, so that the signature is good for nothing else.
const SIGNATURE_CONTEXT: &str = "senic membership list 1\n";

/// A list whose signature is good. Whether its signer is trusted is for [`Trust`](super::Trust) to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignedList {
    text: Arc<str>,
    id: ListId,
    pub(super) cluster: Name,
    signer: PublicKey,
}

/// Why a text is not an acceptable list. In each message, "it" is that text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    #[error("it is not signed")]
    Unsigned,
    #[error("it is over the limit of 16 MiB")]
    TooLong,
    #[error("its format is not version {VERSION} of the signed list; upgrade senic")]
    Version,
    #[error("it has been changed since it was signed; `senicctl cluster apply` signs it again")]
    Changed,
    #[error("it is the list of another cluster")]
    OtherCluster,
    #[error("it is signed by {0}, which is not among this node's `admin_keys`")]
    Untrusted(PublicKey),
}

impl SignedList {
    /// Bytes in the longest list.
    pub const MAX_LEN: usize = MAX_FILE_BYTES as usize;

    /// Signs `peers`, the text of a peer file, as the list of this cluster with this serial.
    pub fn sign(
        key: &AdminKey,
        cluster: Name,
        serial: u64,
        peers: &str,
    ) -> Result<Self, ListError> {
        let signed = normalize(&format!("# cluster {cluster} serial {serial}\n{peers}"));
        let signature = key.sign([SIGNATURE_CONTEXT, &signed].concat().as_bytes());
        Self::parse(&format!("{LABEL}{VERSION} {signature}\n{signed}"))
    }

    /// Checks a list's signature. A byte-order mark, CRLF and white space at the ends of lines and of
    /// the text make no difference.
    pub fn parse(text: &str) -> Result<Self, ListError> {
        if text.len() > Self::MAX_LEN {
            return Err(ListError::TooLong);
        }
        let text = normalize(text);
        let rest = text.strip_prefix(LABEL).ok_or(ListError::Unsigned)?;
        let rest = rest.strip_prefix(VERSION).and_then(|rest| rest.strip_prefix(' '));
        let (signature, signed) =
            rest.ok_or(ListError::Version)?.split_once('\n').ok_or(ListError::Changed)?;
        let signature = Signature::parse(signature)
            .filter(|signature| signature.covers([SIGNATURE_CONTEXT, signed].concat().as_bytes()));
        let (signature, (cluster, serial)) =
            signature.zip(heading(&text)).ok_or(ListError::Changed)?;
        let id = ListId { serial, digest: senic_keymgr::digest(text.as_bytes()) };
        Ok(Self { text: text.into(), id, cluster, signer: signature.signer })
    }

    /// The serial in a list's text, even if that has been edited since; zero if it was never signed.
    pub fn stated_serial(text: &str) -> u64 {
        heading(text).map_or(0, |(_, serial)| serial)
    }

    pub fn id(&self) -> ListId {
        self.id
    }

    pub fn signer(&self) -> PublicKey {
        self.signer
    }

    pub fn text(&self) -> &Arc<str> {
        &self.text
    }
}

/// The cluster's id and the serial, from the line after the signature.
fn heading(text: &str) -> Option<(Name, u64)> {
    let line = text.lines().skip_while(|line| !line.contains(LABEL)).nth(1)?;
    let (cluster, serial) = line.strip_prefix("# cluster ")?.split_once(" serial ")?;
    Some((cluster.parse().ok()?, serial.trim().parse().ok()?))
}

fn normalize(text: &str) -> String {
    let lines = text.trim_start_matches('\u{feff}').trim().lines();
    lines.flat_map(|line| [line.trim_end(), "\n"]).collect()
}
