//! Nodes with keys and configuration files, and the daemons that run on them.

use std::ffi::OsStr;
use std::fmt::Write;
use std::fs::{self, File};
use std::io::Write as _;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use senic::Client;
use senic_host::{Mac, Netlink};
use senic_ipc::control::DEFAULT_SOCKET;
use senic_ipc::status::State;
use senic_keymgr::Identity;
use tempfile::TempDir;

use crate::process::{kill_on_thread_exit, shell};
use crate::relay::Relay;
use crate::wiring::mac_text;
use crate::{Daemon, Guest, Layout, Machine, Namespace, Process, Switch, binary, wait_until};

/// senic's default port, which every node of a lab uses.
const PORT: u16 = 7364;

/// How long to wait for something that normally takes milliseconds. The timeout is long because the
/// machine may be very busy.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

/// A test network with its nodes. The daemons that a lab starts belong to the caller.
pub struct Lab {
    /// The nodes, named `a` to `z`, and after that `n26`, `n27` and so on.
    pub nodes: Vec<Node>,
    /// The switch between the nodes; `None` unless the lab was built from a switched layout.
    switch: Option<Switch>,
    /// One relay for each rail of a loopback lab; empty in every other lab.
    relays: Vec<Relay>,
    /// Holds the nodes' keys, configuration files, control sockets and logs.
    folder: TempDir,
}

/// One senic node: its identity, its addresses, and where its programs run.
pub struct Node {
    pub name: String,
    /// The node's public key, as a configuration file spells it.
    pub public_key: String,
    /// The path of the control socket of the node's daemon.
    pub socket: PathBuf,
    /// The address at which peers reach this node, for each rail. In a loopback lab these are the
    /// relays' addresses.
    pub addresses: Vec<IpAddr>,
    /// The node's addresses inside the tunnel: first IPv4, then IPv6.
    pub tunnel: [IpAddr; 2],
    /// A `senicd` from another build that this node runs; `None` for the current build's.
    pub senicd: Option<PathBuf>,
    /// A `senicctl` from another build that this node runs; `None` for the current build's.
    pub senicctl: Option<PathBuf>,
    host: Host,
    /// The TOML lines that name the interface, and any address, in each `[[rail]]` table.
    rails: Vec<String>,
}

/// Where a node's programs run.
enum Host {
    /// In the calling process's own network namespace.
    Local,
    /// In a network namespace of the node's own.
    Namespace(Namespace),
    /// In an emulated machine.
    Guest(Arc<Guest>),
}

/// The parts of a node's configuration file that do not follow from the lab's topology.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The `backend` of every rail, such as `xdp`, `udp` or `auto`.
    pub backend: &'static str,
    /// TOML lines for the top of the file.
    pub settings: String,
    /// TOML lines that are added to every `[[rail]]` table.
    pub rail: String,
    /// Whether the file has a `[tunnel]` table, and `tunnel_ips` for each peer.
    pub tunnel: bool,
}

impl Setup {
    pub fn new(backend: &'static str, settings: impl Into<String>) -> Self {
        Self { backend, settings: settings.into(), rail: String::new(), tunnel: false }
    }

    /// Sets the TOML lines that are added to every `[[rail]]` table.
    #[must_use]
    pub fn with_rail(self, lines: impl Into<String>) -> Self {
        Self { rail: lines.into() + "\n", ..self }
    }

    /// Enables the tunnel, in which each node has its [`Node::tunnel`] addresses.
    #[must_use]
    pub fn with_tunnel(self) -> Self {
        Self { tunnel: true, ..self }
    }
}

impl Lab {
    /// Builds a lab whose nodes are network namespaces, joined by veth pairs. Needs root.
    pub fn wired(layout: Layout) -> Result<Self> {
        let (namespaces, switch) = layout.build(0)?;
        Self::empty(switch)?.with_nodes(layout, namespaces.into_iter().map(Host::Namespace))
    }

    /// Builds a lab whose first node is an emulated machine, and whose other nodes are network
    /// namespaces. Needs root, and the layout must be switched.
    pub fn emulated(layout: Layout, machine: Machine) -> Result<Self> {
        let (namespaces, switch) = layout.build(1)?;
        let lab = Self::empty(switch)?;
        let guest = Guest::boot(machine, &layout, &lab.switch()?.namespace, lab.folder.path())?;
        let others = namespaces.into_iter().map(Host::Namespace);
        lab.with_nodes(layout, std::iter::once(Host::Guest(guest.into())).chain(others))
    }

    fn with_nodes(mut self, layout: Layout, hosts: impl Iterator<Item = Host>) -> Result<Self> {
        for (node, host) in hosts.enumerate() {
            let rails = (0..layout.rails)
                .map(|rail| (format!("interface = \"r{rail}\""), layout.address(node, rail)));
            self.add_node(host, rails)?;
        }
        Ok(self)
    }

    /// Builds a lab of two nodes on random loopback addresses, for the `udp` backend. Needs no
    /// privilege.
    pub fn loopback(rails: usize) -> Result<Self> {
        let (mut lab, [high, low]) =
            (Self::empty(None)?, [(); 2].map(|()| rand::random_range(1..255)));
        // Each rail has four addresses: hosts 0 and 1 are the nodes, and hosts 2 and 3 are the
        // relay's addresses for them.
        let address = |rail: usize, host: usize| {
            SocketAddr::from((Ipv4Addr::new(127, high, low, (4 * rail + host + 1) as u8), PORT))
        };
        for node in 0..2 {
            let lines =
                |rail| format!("interface = \"lo\"\naddress = \"{}\"", address(rail, node).ip());
            lab.add_node(
                Host::Local,
                (0..rails).map(|rail| (lines(rail), address(rail, node + 2).ip())),
            )?;
        }
        let relay = |rail| {
            Relay::start(
                [0, 1].map(|host| address(rail, host)),
                [2, 3].map(|host| address(rail, host)),
            )
        };
        lab.relays = (0..rails).map(relay).collect::<Result<_>>()?;
        Ok(lab)
    }

    /// Describes two nodes on these interfaces of real hosts. The caller fills in the addresses of
    /// both nodes, and the public key of the remote one.
    pub fn between_hosts(interfaces: &[String]) -> Result<Self> {
        let mut lab = Self::empty(None)?;
        let rail = |name| (format!("interface = {name:?}"), Ipv4Addr::UNSPECIFIED.into());
        (0..2).try_for_each(|_| lab.add_node(Host::Local, interfaces.iter().map(rail)))?;
        Ok(lab)
    }

    fn empty(switch: Option<Switch>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("senic-lab-").tempdir()?;
        Ok(Self { nodes: Vec::new(), switch, relays: Vec::new(), folder })
    }

    /// Adds a node with a new key. `rails` gives each rail's TOML lines and the address at which
    /// peers reach it.
    fn add_node(
        &mut self,
        host: Host,
        rails: impl Iterator<Item = (String, IpAddr)>,
    ) -> Result<()> {
        let name = match self.nodes.len() {
            index @ 0..26 => char::from(b'a' + index as u8).into(),
            index => format!("n{index}"),
        };
        let identity = Identity::generate(&mut rand::rng());
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.file(&format!("{name}.key")))?;
        file.write_all(identity.to_text().as_bytes())?;
        let (rails, addresses) = rails.unzip();
        let public_key = identity.public_key().to_string();
        // A Unix socket does not work in the folder that an emulated machine shares with the host.
        let socket = match host {
            Host::Guest(_) => DEFAULT_SOCKET.into(),
            _ => self.file(&format!("{name}.sock")),
        };
        let host_number = self.nodes.len() as u8 + 1;
        let tunnel = [
            [10, 78, 0, host_number].into(),
            [0xfd78, 0, 0, 0, 0, 0, 0, u16::from(host_number)].into(),
        ];
        let (senicd, senicctl) = (None, None);
        self.nodes.push(Node {
            name,
            public_key,
            socket,
            addresses,
            tunnel,
            senicd,
            senicctl,
            host,
            rails,
        });
        Ok(())
    }

    /// Returns the path of a file with this name in the lab's temporary folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn switch(&self) -> Result<&Switch> {
        self.switch.as_ref().context("this lab has no switch")
    }

    /// Makes a rail silently drop every packet if `cut` is true, and repairs the rail otherwise.
    pub fn set_cut(&self, rail: usize, cut: bool) -> Result<()> {
        match self.relays.get(rail) {
            Some(relay) => relay.set_cut(cut),
            None => self.switch()?.set_loss(rail, f64::from(u8::from(cut)))?,
        }
        Ok(())
    }

    /// Gives each node permanent neighbour entries for all the others. A large lab needs this,
    /// because the kernel's limit on learned entries applies to all namespaces together.
    pub fn pin_neighbours(&self) -> Result<()> {
        let mut batch = String::new();
        for node in &self.nodes {
            for rail in 0..node.rails.len() {
                let (mac, address) = node.endpoint(rail)?;
                let mac = mac_text(mac);
                writeln!(batch, "neighbour replace {} lladdr {mac} dev r{rail}", address.ip())?;
            }
        }
        self.nodes.iter().try_for_each(|node| crate::wiring::ip(node.namespace()?, &batch))
    }

    /// Returns the text of a node's configuration file. All nodes have the same list of peers,
    /// which includes the node itself.
    pub fn config(
        &self,
        node: usize,
        Setup { backend, settings, rail: lines, tunnel }: &Setup,
    ) -> String {
        let Node { name, socket, rails, tunnel: [v4, v6], .. } = &self.nodes[node];
        let socket = socket.strip_prefix(&self.folder).unwrap_or(socket).display();
        let mut text = format!(
            "name = \"{name}\"\nkey_file = \"{name}.key\"\nsocket = \"{socket}\"\n{settings}\n"
        );
        if *tunnel {
            let _ = write!(text, "\n[tunnel]\naddress = [\"{v4}/24\", \"{v6}/64\"]\n");
        }
        for rail in rails {
            let _ = write!(text, "\n[[rail]]\n{rail}\nbackend = \"{backend}\"\n{lines}");
        }
        for Node { name, public_key, addresses, tunnel: [v4, v6], .. } in &self.nodes {
            let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
            let _ = write!(
                text,
                "\n[[peer]]\nname = \"{name}\"\npublic_key = \"{public_key}\"\naddresses = {addresses:?}\n"
            );
            if *tunnel {
                let _ = writeln!(text, "tunnel_ips = [\"{v4}\", \"{v6}\"]");
            }
        }
        text
    }

    /// Writes a node's configuration file, and returns its path.
    pub fn save_config(&self, node: usize, text: &str) -> Result<PathBuf> {
        let path = self.file(&format!("{}.toml", self.nodes[node].name));
        fs::write(&path, text)?;
        Ok(path)
    }

    /// Starts `senicd` on a node with this configuration text, and waits until it answers.
    pub fn start(&self, node: usize, config: &str) -> Result<Daemon> {
        self.launch(node, config)?.wait_until_ready()
    }

    /// Saves the configuration and starts `senicd`, without waiting for it to answer.
    fn launch(&self, node: usize, config: &str) -> Result<Daemon> {
        let (path, node) = (self.save_config(node, config)?, &self.nodes[node]);
        let socket = senic_config::Config::load(&path)?.socket.context("it names no socket")?;
        let log =
            self.folder.path().join(socket.with_extension("log").file_name().unwrap_or_default());
        let mut command = node.command(node.senicd.clone().map_or_else(|| binary("senicd"), Ok)?);
        let process =
            Process::spawn(command.arg("--config").arg(path).stderr(File::create(&log)?))?;
        Ok(Daemon { process, socket, guest: node.guest().ok().cloned(), log })
    }

    /// Starts the nodes' daemons one after another, and waits until each has a path on every rail
    /// to each peer. `setup` is called with each node's index.
    pub fn start_all(&self, setup: impl Fn(usize) -> Setup) -> Result<Vec<Daemon>> {
        let start = |node| self.start(node, &self.config(node, &setup(node)));
        self.wait_until_connected((0..self.nodes.len()).map(start).collect::<Result<_>>()?)
    }

    /// Starts all the nodes' daemons at once, and then waits for their paths as [`Lab::start_all`]
    /// does.
    pub fn start_together(&self, setup: impl Fn(usize) -> Setup) -> Result<Vec<Daemon>> {
        let launch = |node| self.launch(node, &self.config(node, &setup(node)));
        let launched = (0..self.nodes.len()).map(launch).collect::<Result<Vec<_>>>()?;
        self.wait_until_connected(
            launched.into_iter().map(Daemon::wait_until_ready).collect::<Result<_>>()?,
        )
    }

    /// Waits until each daemon has, to each peer, at least as many paths up as it has rails.
    fn wait_until_connected(&self, daemons: Vec<Daemon>) -> Result<Vec<Daemon>> {
        for (daemon, node) in daemons.iter().zip(&self.nodes) {
            daemon.wait_for("all paths", |status| {
                let paths_up = |peer: &senic_ipc::status::Peer| {
                    peer.paths.iter().filter(|path| path.state == State::Up).count()
                };
                status.peers.iter().all(|peer| paths_up(peer) >= node.rails.len())
            })?;
        }
        Ok(daemons)
    }
}

impl Node {
    pub fn namespace(&self) -> Result<&Namespace> {
        let Host::Namespace(namespace) = &self.host else { bail!("this node is in no namespace") };
        Ok(namespace)
    }

    pub fn guest(&self) -> Result<&Arc<Guest>> {
        let Host::Guest(guest) = &self.host else { bail!("this node is no emulated machine") };
        Ok(guest)
    }

    /// Returns a command that runs `program` on this node.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        match &self.host {
            Host::Local => kill_on_thread_exit(program),
            Host::Namespace(namespace) => namespace.command(program),
            Host::Guest(guest) => guest.command(program),
        }
    }

    /// Runs a shell script on this node, up to its first failure, and returns its stdout.
    pub fn sh(&self, script: &str) -> Result<String> {
        shell(self.command("sh"), script)
    }

    /// Returns a library client for this node's daemon.
    pub fn client(&self) -> Client {
        Client::new(&self.socket)
    }

    /// Starts a server with a shell command, and waits until something listens on this TCP port.
    pub fn serve(&self, command: &str, port: u16) -> Result<Process> {
        let server = self.spawn(command)?;
        let listens = || self.sh(&format!("ss -Hltn sport = :{port} | grep -q .")).ok();
        wait_until(command, WAIT_TIMEOUT, listens).map(|_| server)
    }

    /// Starts a shell command on this node, and discards its output.
    pub fn spawn(&self, command: &str) -> Result<Process> {
        Process::spawn(
            self.command("sh")
                .args(["-c", &format!("exec {command}")])
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        )
    }

    /// Returns this node's Ethernet address on a rail, and its IP address there with senic's port.
    pub fn endpoint(&self, rail: usize) -> Result<(Mac, SocketAddr)> {
        let mac = match &self.host {
            Host::Guest(_) => Some(crate::guest::rail_mac(rail)),
            _ => self.namespace()?.run(|| Ok(Netlink::new()?.link(&format!("r{rail}"))?))?.mac,
        };
        Ok((mac.context("not Ethernet")?, SocketAddr::new(self.addresses[rail], PORT)))
    }

    fn senicctl(&self) -> Result<Command> {
        let mut command =
            self.command(self.senicctl.clone().map_or_else(|| binary("senicctl"), Ok)?);
        command.arg("--socket").arg(&self.socket);
        Ok(command)
    }

    /// Runs `senicctl` with these space-separated arguments, and returns its stdout followed by its
    /// stderr. If the program fails, that text is the error.
    pub fn run(&self, arguments: &str) -> Result<String> {
        let output = self.senicctl()?.args(arguments.split(' ')).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        anyhow::ensure!(output.status.success(), "{text}");
        Ok(text)
    }

    /// Starts `senicctl` for this node's daemon, with pipes for its stdin, stdout and stderr.
    pub fn ctl(&self, arguments: &[&str]) -> Result<Process> {
        let mut command = self.senicctl()?;
        command.args(arguments);
        Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }
}
