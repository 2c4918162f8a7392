//! The Debian package, the README's walk-through and the Ansible role, on nodes that each have a
//! private file system.

use std::fs::{self, File};

use senic_lab::{Layout, Pattern, Process, Setup, binary, wait_until};

use crate::releases::released_program;
use crate::{Cluster, MIB, SOON, source, switched};

/// A cluster whose nodes each have their own `/run`, overlays on `/etc`, `/usr` and `/var`, and a
/// mock `systemctl`. Nothing that is installed on a node reaches the real host's files.
struct Hosts(Cluster);

impl Cluster {
    /// Builds a Debian package of the build under test on `node`, and returns the package's path.
    pub(crate) fn package(&self, node: usize) -> String {
        let (build, out) = (binary("senicd").unwrap().with_file_name(""), self.lab.file(""));
        let settings = format!(
            "BUILD={} OUT={} DPKG_DEB_COMPRESSOR_TYPE=none",
            build.display(),
            out.display()
        );
        self.sh(node, &format!("{settings} {}", source("deploy/package"))).trim().into()
    }

    /// Repacks a package with a higher version on `node`, and returns the new package's path.
    pub(crate) fn newer_package(&self, node: usize, package: &str) -> String {
        let newer = self.lab.file("newer").display().to_string();
        self.sh(
            node,
            &format!(
                "dpkg-deb --raw-extract {package} {newer}
                sed -i '/^Version:/s/$/+1/' {newer}/DEBIAN/control
                dpkg-deb -Znone --build {newer}"
            ),
        );
        format!("{newer}.deb")
    }
}

impl Hosts {
    fn new(layout: Layout) -> Option<Self> {
        let cluster = Cluster::wired(layout)?;
        for node in 0..layout.nodes {
            cluster.sh(node, &format!(
                "mount -t tmpfs -o mode=755 none /run; mkdir /run/home; ln -s {} /run/journal
                for folder in etc usr var; do
                    mkdir /run/$folder /run/$folder.work
                    mount -t overlay -o lowerdir=/$folder,upperdir=/run/$folder,workdir=/run/$folder.work none /$folder
                done
                rm -rf /etc/senic /usr/local/bin/senic* /usr/sbin/policy-rc.d
                install {} /usr/bin/systemctl",
                cluster.lab.file("journal").display(),
                source("lab/tests/e2e/systemctl"),
            ));
        }
        Some(Self(cluster))
    }

    /// Returns the mock `systemctl`'s starts and stops since the last call.
    fn take_journal(&self) -> String {
        let journal = fs::read_to_string(self.0.lab.file("journal")).unwrap_or_default();
        fs::write(self.0.lab.file("journal"), "").unwrap();
        journal.replace('"', "").replace('\n', ", ")
    }

    /// How many hand-overs a node has had since its unit was started.
    fn hand_overs(&self, node: usize) -> usize {
        self.0.sh(node, "cat /run/senicd.log").matches("has taken over").count()
    }

    /// Restarts a node's unit with the first release's daemon.
    fn run_first_release(&self, node: usize) {
        let senicd = released_program("senicd").unwrap();
        self.0.sh(
            node,
            &format!(
                "systemctl stop; senicctl tunnel remove; SENICD={} systemctl start",
                senicd.display()
            ),
        );
        self.take_journal();
    }

    /// Runs the commands of the README's "Two hosts" section, and waits as a person would for the
    /// programs that they start in the background.
    fn walk_through(&self) {
        let (Self(cluster), readme) = (self, fs::read_to_string(source("README.md")).unwrap());
        let section =
            readme.split("\n## ").find(|section| section.starts_with("Two hosts")).unwrap();
        for node in 0..2 {
            cluster.sh(node, "for n in 0 1; do ip link set r$n down; ip link set r$n name eth$((n + 1)) up; done");
        }
        let sh_in_home = |node: usize, script| cluster.sh(node, &format!("cd /run/home; {script}"));
        let big = cluster.lab.file("big-file");
        Pattern::write(File::create(&big).unwrap(), 32 * MIB).unwrap();
        sh_in_home(0, format!("ln -s {}", big.display()));

        let (mut printed, mut background) = ([String::new(), String::new()], Vec::<Process>::new());
        for block in section.split("```").skip(1).step_by(2) {
            if let Some(text) = block.strip_prefix("toml") {
                let text = text
                    .replace("KEY THAT A PRINTED", printed[0].trim())
                    .replace("KEY THAT B PRINTED", printed[1].trim());
                for (node, text) in
                    [text.clone(), text.replacen("\"a\"", "\"b\"", 1)].iter().enumerate()
                {
                    sh_in_home(node, format!("cat > senic.toml <<'END'{text}END"));
                }
                continue;
            }
            for (host, command) in block.lines().skip(1).map(|line| line.split_once("# ").unwrap())
            {
                let node = usize::from(host == "b");
                let Some(command) = command.strip_suffix('&') else {
                    printed[node] = sh_in_home(node, command.into());
                    continue;
                };
                background.push(
                    cluster.lab.nodes[node]
                        .spawn(&format!("sh -c 'cd /run/home; exec {command}'"))
                        .unwrap(),
                );
                let wanted = if command.contains("listen") { "[9000]" } else { "eth2" };
                let status =
                    || cluster.sh(node, "senicctl status || true").contains(wanted).then_some(());
                wait_until(command, 4 * SOON, status).unwrap();
            }
        }
        assert!(background.pop().unwrap().finish(SOON).unwrap().0.success());
        sh_in_home(1, format!("cmp copy {}", big.display()));
        assert!(printed[0].contains("1 of 1 peers up"), "{}", printed[0]);
        // veth has no zero-copy mode, so both rails use kernel sockets behind the tc filter.
        let status = cluster.sh(0, "senicctl status");
        assert_eq!([" udp ", " tc "].map(|word| status.matches(word).count()), [2; 2], "{status}");
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for node in &self.0.lab.nodes {
            let _ = node.namespace().and_then(|namespace| namespace.sh("systemctl stop"));
        }
    }
}

#[test]
fn the_readme_walk_through_works_with_the_package() {
    let Some(hosts) = Hosts::new(Layout::default()) else { return };
    let package = hosts.0.package(0);
    (0..2)
        .for_each(|node| _ = hosts.0.sh(node, &format!("dpkg --no-triggers --install {package}")));
    let warnings = hosts.0.sh(
        0,
        "
        systemd-analyze verify --man=no senicd.service 2>&1
        cd /usr/share
        zgrep -q hdr man/man1/senicctl-latency.1.gz; zgrep -q check man/man1/senicd.1.gz
        bash -c '. bash-completion/completions/senicctl.bash; complete -p senicctl' > /dev/null
        pkg-config --exists senic
        test -f $(pkg-config --variable=libdir libfabric)/libfabric/libsenic_fi.so",
    );
    assert_eq!(warnings, "");
    hosts.walk_through();
    assert_eq!(hosts.0.sh(0, "dpkg --no-triggers --purge senic > /dev/null; find /usr/bin /usr/lib -maxdepth 3 -name '*senic*'"), "");
}

#[test]
fn the_package_upgrades_a_running_daemon_or_says_why_not() {
    let Some(hosts) = Hosts::new(Layout::default()) else { return };
    let (cluster, package) = (&hosts.0, hosts.0.package(0));
    let install = || {
        cluster.sh(
            0,
            &format!("dpkg --no-triggers --force-unsafe-io --install {package} 2>&1 > /dev/null"),
        )
    };
    let configure = |before: &str| {
        cluster.sh(0, &format!("{before} /var/lib/dpkg/info/senic.postinst configure 0.1.0 2>&1"))
    };
    assert_eq!(install(), "");
    let config =
        cluster.lab.save_config(0, &cluster.lab.config(0, &Setup::new("xdp", ""))).unwrap();
    let key = cluster.lab.file("a.key");
    cluster.sh(
        0,
        &format!("cp {} /etc/senic/senic.toml; cp {} /etc/senic", config.display(), key.display()),
    );
    assert_eq!((configure(""), hosts.take_journal()), (String::new(), String::new()));

    // The lab's configuration names a `socket`, by a relative path.
    cluster.sh(0, "systemctl start");
    let said = install();
    assert!(said.contains("has taken over") && !said.contains("failed"), "{said}");
    assert_eq!(configure("mkdir -p /run/root/etc; DPKG_ROOT=/run/root"), "");
    let said = configure("echo 'no TOML' >> /etc/senic/senic.toml;");
    assert!(
        said.contains("goes on: /etc/senic/senic.toml") && said.contains("has failed"),
        "{said}"
    );
    assert_eq!((hosts.hand_overs(0), &*hosts.take_journal()), (1, "start a, "));

    cluster.sh(0, "sed -i '$d' /etc/senic/senic.toml");
    hosts.run_first_release(0);
    let said = configure("");
    assert!(said.contains("too old to hand its node over"), "{said}");
    assert_eq!(hosts.take_journal(), "");
}

#[test]
#[ignore = "takes minutes; `make test-install` runs it"]
fn cargo_install_gives_a_working_readme_walk_through() {
    let Some(hosts) = Hosts::new(Layout::default()) else { return };
    let (root, project) = (hosts.0.lab.file("cargo"), fs::canonicalize(source("")).unwrap());
    let mut install = std::process::Command::new("cargo");
    install
        .args(["install", "--locked", "--git", &format!("file://{}", project.display()), "--root"])
        .arg(&root);
    install.arg("--target-dir").arg(root.join("target")).args([
        "senicd",
        "senicctl",
        "senic-bench",
    ]);
    assert!(install.current_dir("/").status().unwrap().success());
    (0..2).for_each(|node| {
        _ = hosts.0.sh(node, &format!("cp {}/bin/* /usr/local/bin", root.display()))
    });
    hosts.walk_through();
}

#[test]
fn the_ansible_role_joins_hosts_and_upgrades_them_one_at_a_time() {
    let Some(hosts) = Hosts::new(switched()) else { return };
    let (cluster, folder) = (&hosts.0, hosts.0.lab.file("").display().to_string());
    let (package, mut inventory) = (hosts.0.package(0), serde_json::Map::new());
    for node in &cluster.lab.nodes {
        // Ansible runs this script in place of ssh. The script's last argument is the command to
        // run on the node.
        let (ssh, enter) = (format!("{folder}/ssh-{}", node.name), node.command("sh"));
        let arguments =
            Vec::from_iter(enter.get_args().map(|word| word.to_str().unwrap())).join(" ");
        cluster.sh(0, &format!("printf '#!/bin/sh\\nfor last; do :; done\\nexec setpriv {arguments} -c \"$last\"' > {ssh}; chmod +x {ssh}"));
        let tunnel = format!("{}/24", node.tunnel[0]);
        let variables = serde_json::json!({"ansible_ssh_executable": ssh, "senic_addresses": node.addresses, "senic_tunnel_address": tunnel});
        inventory.insert(node.name.clone(), variables);
    }
    let shared = serde_json::json!({
        "senic_package": package, "senic_rail_settings": "backend = 'xdp'", "ansible_become": false,
        "ansible_python_interpreter": "/usr/bin/python3", "ansible_pipelining": true,
        "ansible_ssh_transfer_method": "piped", "ansible_remote_tmp": "/run/ansible",
    });
    let inventory = serde_json::json!({"senic": {"hosts": inventory, "vars": shared}});
    fs::write(cluster.lab.file("hosts.json"), inventory.to_string()).unwrap();
    cluster.sh(0, &format!("cp -r {} {folder}", source("deploy/ansible")));
    // Ansible's messages go to a file, and to stderr if it fails.
    let script = |command: &str| {
        format!(
            "cd {folder}; export HOME={folder} LC_ALL=C.UTF-8
            {command} > $$.log 2>&1 || {{ cat $$.log >&2; exit 1; }}; cat $$.log"
        )
    };
    let controller = &cluster.lab.switch().unwrap().namespace;
    let play = |flags: &str| {
        controller.sh(&script(&format!("ansible-playbook -i hosts.json ansible/site.yml {flags}")))
    };
    std::thread::scope(|scope| {
        let lint = script("env -C ansible ansible-lint --offline --strict");
        scope.spawn(move || controller.sh(&lint).unwrap());
        play("").unwrap();
    });
    assert_eq!(hosts.take_journal(), "start a, start b, ");
    cluster.sh(0, "ping -c 1 -w 20 10.78.0.2");
    let key = cluster.sh(1, "senicctl key public /etc/senic/senic.key");

    // Changing the port cuts the first host off from its peer, so the play stops before it reaches
    // the second host. A reload is enough for a port.
    play("-e '{senic_settings: port = 7365, senic_patience: 1}'").unwrap_err();
    let reloads = |node| cluster.sh(node, "cat /run/senicd.log").matches("reloaded").count();
    assert_eq!((reloads(0), reloads(1), hosts.hand_overs(0)), (1, 0, 0));
    assert_eq!(hosts.take_journal(), "");

    // The first host gets a new package, and is upgraded once: by the role, and not by the package.
    // The second gets a setting that a reload holds back, but its daemon is too old to hand over.
    let a = serde_json::json!({"senic_package": cluster.newer_package(0, &package)});
    let b = serde_json::json!({"senic_settings": "metrics = '127.0.0.1:9364'"});
    fs::create_dir(cluster.lab.file("host_vars")).unwrap();
    fs::write(cluster.lab.file("host_vars/a.json"), a.to_string()).unwrap();
    fs::write(cluster.lab.file("host_vars/b.json"), b.to_string()).unwrap();
    cluster.sh(1, "sed -i /^port/d /etc/senic/senic.toml");
    hosts.run_first_release(1);
    let said = play("").unwrap();
    assert_eq!(said.matches("too old to hand its node over").count(), 1, "{said}");
    assert_eq!((hosts.hand_overs(0), &*hosts.take_journal()), (1, "stop b, start b, "));
    assert!(cluster.sh(0, "senicctl peer list; senicctl ping b -c 1").contains(key.trim()));

    // A play that is limited to one host must be given the other host's public key, and then
    // changes nothing.
    assert!(play("--limit a").unwrap_err().to_string().contains("Run on all of senic_hosts"));
    play(&format!("--limit a -e senic_public_key={}", key.trim())).unwrap();
    assert_eq!((hosts.hand_overs(0), &*hosts.take_journal()), (1, ""));
}
