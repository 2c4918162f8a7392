//! The cluster file, which says whose membership lists a node accepts.

use std::path::Path;

use senic_wire::{Name, PublicKey};
use serde::Deserialize;

use super::{ListError, SignedList};
use crate::values::{List, Text};
use crate::{Error, Source};

/// A cluster's id, and the public keys of those who may sign its list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trust {
    pub cluster: Name,
    pub admin_keys: Vec<PublicKey>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClusterFile {
    cluster: Text<Name>,
    admin_keys: List<PublicKey>,
}

impl Trust {
    /// The file's name, unless the configuration gives another.
    pub const FILE_NAME: &str = "cluster.pub";

    /// Returns `None` if there is no such file.
    pub fn read(file: &Path) -> Result<Option<Self>, Error> {
        let parsed = Source::read_if_present(file)?.map(|source| source.parse()).transpose()?;
        Ok(parsed.map(|ClusterFile { cluster, admin_keys }| Self {
            cluster: cluster.0,
            admin_keys: admin_keys.0,
        }))
    }

    pub fn to_text(&self) -> String {
        let keys = Vec::from_iter(self.admin_keys.iter().map(ToString::to_string));
        format!(
            "# A node takes membership lists of this cluster that one of these keys has signed.\n\
            cluster = \"{}\"\nadmin_keys = {keys:?}\n",
            self.cluster
        )
    }

    pub fn check(&self, list: &SignedList) -> Result<(), ListError> {
        if list.cluster != self.cluster {
            return Err(ListError::OtherCluster);
        }
        let signer = list.signer();
        self.admin_keys.contains(&signer).then_some(()).ok_or(ListError::Untrusted(signer))
    }
}
