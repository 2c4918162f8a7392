//! Runs Python on a node, with the package `senic` of the same build as the running program.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::Result;

use crate::{Lab, binary};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../python/senic/", $name)))),*] };
}

/// The package's files, which are built in so that the benchmark needs no checkout.
const PACKAGE: [(&str, &str); 5] =
    sources!("__init__.py", "_blocking.py", "_common.py", "_transport.py", "aio.py");

impl Lab {
    /// Returns a command that runs `program` on a node, in an environment where Python finds the package and
    /// the node's daemon. If the build's native module is not there, Python needs an installed package.
    pub fn with_python_package(&self, node: usize, program: &str) -> Result<Command> {
        let (folder, node) = (self.file("python"), &self.nodes[node]);
        if let Ok(native) = binary("libsenic_python.so")
            && !folder.exists()
        {
            let package = folder.join("senic");
            fs::create_dir_all(&package)?;
            PACKAGE.iter().try_for_each(|(name, text)| fs::write(package.join(name), text))?;
            symlink(native, package.join("_native.abi3.so"))?;
        }
        let mut command = node.command(program);
        command.env("PYTHONPATH", folder).env("SENIC_SOCKET", &node.socket);
        Ok(command)
    }
}
