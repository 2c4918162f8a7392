//! A node inside a machine that QEMU emulates, where Linux's real drivers run the NICs.
//!
//! Each NIC is backed by a TAP device in one of the switch's bridges. The machine sees the host's
//! files. `senic-guest` sends it commands over one more NIC, named `lab`. The scripts that fetch
//! and boot its kernel are in `lab/guest`.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use senic_host::Mac;

use crate::process::shell;
use crate::wiring::{ip, mac_text, port};
use crate::{Layout, Namespace, Process, binary, wait_until};

/// How long a machine may take to boot. Booting takes about 15 s when the host's cores are idle.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

/// The Ethernet address of the NIC that carries commands.
const LAB_MAC: &str = "52:54:00:79:00:02";

/// The kernel and hardware of a machine to emulate. A [`Guest`] is such a machine, running.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// A version of Linux that `lab/guest/fetch` has fetched, such as `6.12`.
    pub kernel: &'static str,
    /// The model of every rail's NIC.
    pub nic: NicModel,
    /// Whether the machine has an IOMMU, which `vfio-pci` needs.
    pub iommu: bool,
    /// Whether systemd is the machine's init process. Otherwise `senic-guest` is.
    pub systemd: bool,
}

/// A NIC that QEMU can emulate, named after its Linux driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicModel {
    Igb,
    VirtioNet,
    Vmxnet3,
    E1000e,
}

impl Machine {
    pub fn new(kernel: &'static str, nic: NicModel) -> Self {
        Self { kernel, nic, iommu: false, systemd: false }
    }
}

impl NicModel {
    /// The name of the NIC's Linux driver module.
    pub fn driver(self) -> &'static str {
        match self {
            Self::Igb => "igb",
            Self::VirtioNet => "virtio_net",
            Self::Vmxnet3 => "vmxnet3",
            Self::E1000e => "e1000e",
        }
    }

    /// QEMU's name for the device, with its options.
    fn device(self) -> &'static str {
        match self {
            // Zero-copy needs the DMA API, which virtio uses only with `iommu_platform`.
            Self::VirtioNet => {
                "virtio-net-pci,disable-legacy=on,iommu_platform=on,mq=on,rss=on,vectors=10"
            }
            other => other.driver(),
        }
    }
}

/// A running emulated machine. Dropping this kills QEMU, and prints the machine's console if the
/// thread is panicking.
pub struct Guest {
    qemu: Process,
    /// The switch's namespace, which holds QEMU and its TAP devices. Commands are sent to the
    /// machine from there.
    switch: Namespace,
    /// The path of the `senic-guest` program.
    agent: PathBuf,
    /// The path of QEMU's QMP control socket.
    monitor: PathBuf,
    /// The file that receives the machine's serial console.
    console: PathBuf,
}

impl Guest {
    /// Boots the layout's first node, and gives its rails their addresses. `folder` is the only
    /// host folder that the machine can write to.
    pub(crate) fn boot(
        machine: Machine,
        layout: &Layout,
        switch: &Namespace,
        folder: &Path,
    ) -> Result<Self> {
        add_taps(machine.nic, layout, switch)?;
        let (monitor, console) = (folder.join("monitor.sock"), folder.join("console.log"));
        let mut qemu = switch.command("qemu-system-x86_64");
        qemu.args(hardware_arguments(machine, layout).split_whitespace())
            .args(boot_arguments(machine, layout, folder)?)
            .args(["-qmp", &format!("unix:{},server,nowait", monitor.display())])
            .args(["-serial", &format!("file:{}", console.display())]);
        let mut guest = Self {
            qemu: Process::spawn(&mut qemu)?,
            switch: switch.try_clone()?,
            agent: binary("senic-guest")?,
            monitor,
            console,
        };
        let booted = wait_until("the machine to boot", BOOT_TIMEOUT, || {
            let is_running = matches!(guest.qemu.0.try_wait(), Ok(None));
            std::thread::sleep(Duration::from_millis(200));
            if is_running { guest.sh("true").ok().map(|_| true) } else { Some(false) }
        });
        ensure!(booted.unwrap_or(false), "{machine:?} did not boot:\n{}", guest.console());
        guest.sh(&format!("ip -batch - <<END\n{}END", layout.address_commands(0)))?;
        Ok(guest)
    }

    /// Returns a command that runs `program` inside the machine.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.switch.command(&self.agent);
        command.arg("run").arg(program);
        command
    }

    fn sh(&self, script: &str) -> Result<String> {
        shell(self.command("sh"), script)
    }

    /// Sets the carrier of a rail's NIC, as if its cable were plugged in or pulled out.
    pub fn set_link(&self, rail: usize, up: bool) -> Result<()> {
        let mut monitor = UnixStream::connect(&self.monitor)?;
        let arguments = serde_json::json!({"name": format!("r{rail}"), "up": up});
        let request = serde_json::json!({"execute": "set_link", "arguments": arguments});
        writeln!(monitor, r#"{{"execute": "qmp_capabilities"}}{request}"#)?;
        let is_answer =
            |line: &String| line.starts_with("{\"return") || line.starts_with("{\"error");
        let answer = BufReader::new(monitor).lines().map_while(Result::ok).filter(is_answer).nth(1);
        ensure!(answer.as_ref().is_some_and(|line| line.contains("return")), "QEMU: {answer:?}");
        Ok(())
    }

    /// Everything that the machine has printed on its serial console.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the emulated machine's console:\n{}", self.console());
        }
    }
}

/// The Ethernet address of the emulated machine's NIC on a rail.
pub(crate) fn rail_mac(rail: usize) -> Mac {
    [0x52, 0x54, 0, 0x77, rail as u8, 1]
}

/// The number of queues on each rail's TAP device. Only QEMU's virtio model has one TAP queue for
/// each NIC queue.
fn tap_queues(nic: NicModel, layout: &Layout) -> usize {
    if nic == NicModel::VirtioNet { layout.queues } else { 1 }
}

/// Creates the TAP devices in the switch: one for commands, and one in each rail's bridge.
fn add_taps(nic: NicModel, layout: &Layout, switch: &Namespace) -> Result<()> {
    let mut batch = String::from(
        "tuntap add lab mode tap\naddress add 10.79.0.1/24 dev lab\nlink set lab up\n",
    );
    let kind = if tap_queues(nic, layout) > 1 { "tap multi_queue" } else { "tap" };
    for rail in 0..layout.rails {
        let (tap, mtu) = (port(0, rail), layout.mtu);
        writeln!(
            batch,
            "tuntap add {tap} mode {kind}\nlink set {tap} mtu {mtu} master br{rail} up"
        )?;
    }
    ip(switch, &batch)
}

/// Returns QEMU's arguments for the processors, memory and NICs, separated by white space.
fn hardware_arguments(machine: Machine, layout: &Layout) -> String {
    let mut arguments = String::from(
        "-M q35,kernel-irqchip=split -accel tcg -cpu max -smp 2 -m 2G -nodefaults -display none -no-reboot",
    );
    if machine.iommu {
        arguments += " -device intel-iommu,intremap=on,caching-mode=on";
    }
    let tap = "script=no,downscript=no";
    arguments += &format!(
        " -netdev tap,id=lab,ifname=lab,{tap} -device virtio-net-pci,netdev=lab,mac={LAB_MAC},romfile="
    );
    let (device, queues) = (machine.nic.device(), tap_queues(machine.nic, layout));
    for rail in 0..layout.rails {
        let (name, mac) = (port(0, rail), mac_text(rail_mac(rail)));
        arguments += &format!(
            " -netdev tap,id=r{rail},ifname={name},queues={queues},{tap}
            -device pcie-root-port,id=slot{rail},chassis={rail}
            -device {device},bus=slot{rail},netdev=r{rail},mac={mac},romfile="
        );
    }
    arguments
}

/// Returns QEMU's arguments for the kernel and the shared folders, and writes the initramfs into
/// `folder`.
fn boot_arguments(machine: Machine, layout: &Layout, folder: &Path) -> Result<Vec<String>> {
    let Machine { kernel: version, nic, iommu, systemd } = machine;
    let project = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?;
    let kernel = project.join("target/kernels").join(version);
    let image = fs::read_dir(kernel.join("boot"))
        .into_iter()
        .flatten()
        .flatten()
        .find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"))
        .with_context(|| format!("Linux {version} is missing; run `lab/guest/fetch {version}`"))?;
    let initramfs = folder.join("initramfs");
    let mut make = Command::new(project.join("lab/guest/initramfs"));
    let made = make.arg(&kernel).stdout(File::create(&initramfs)?).status()?;
    ensure!(made.success(), "cannot make an initramfs");

    let (kernel, folder, agent) = (kernel.display(), folder.display(), binary("senic-guest")?);
    let rails = String::from_iter(
        (0..layout.rails).map(|rail| format!("+{},r{rail}", mac_text(rail_mac(rail)))),
    );
    let command_line = format!(
        "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests net.ifnames=0 kernel={kernel} \
        folder={folder} agent={} driver={} nics={LAB_MAC},lab{rails}{}{}",
        agent.display(),
        nic.driver(),
        if iommu { " intel_iommu=on" } else { "" },
        if systemd { " systemd=yes" } else { "" },
    );
    let share = "security_model=none,multidevs=remap";
    let arguments = [
        ("-kernel", image.path().display().to_string()),
        ("-initrd", initramfs.display().to_string()),
        ("-append", command_line),
        ("-virtfs", format!("local,path=/,mount_tag=root,readonly=on,{share}")),
        ("-virtfs", format!("local,path={folder},mount_tag=lab,{share}")),
    ];
    Ok(arguments.into_iter().flat_map(|(flag, value)| [flag.into(), value]).collect())
}
