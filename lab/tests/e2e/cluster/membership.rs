//! The signed membership list: `cluster apply`, blocks, and lists that must change nothing.

use std::fs;
use std::time::{Duration, Instant};

use senic_config::{SignedList, Trust};
use senic_ipc::admin::Admin;
use senic_ipc::control::Request;
use senic_ipc::status::{State, Status};
use senic_keymgr::AdminKey;
use senic_lab::Setup;

use crate::{Cluster, switched};

fn serial(status: &Status) -> u64 {
    status.list.as_ref().map_or(0, |list| list.serial)
}

impl Cluster {
    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.lab.file(file)).unwrap()
    }

    fn wait_for_serial(&self, node: usize, wanted: u64) {
        self.daemons[node].wait_for("the list", |status| serial(status) == wanted).unwrap();
    }

    /// Hands a list to a node's daemon, as `cluster apply` does.
    fn set_list(&self, node: usize, text: &str) -> std::io::Result<()> {
        let part = Request::Admin(Admin::ListPart { text: text.into() });
        let connection = self.lab.nodes[node].client().ask(&part)?;
        connection.reply()?;
        connection.ask(&Request::Admin(Admin::SetList))?;
        connection.reply().map(drop)
    }

    /// Signs the entries of `text` with the cluster's own key, or with another.
    fn sign(&self, text: &str, serial: u64, key: Option<AdminKey>) -> String {
        let trust = Trust::read(&self.lab.file("out/cluster.pub")).unwrap().unwrap();
        let key = key.unwrap_or(AdminKey::from_text(&self.read("out/cluster.admin-key")).unwrap());
        let entries = &text[text.find("[[peer]]").unwrap()..];
        SignedList::sign(&key, trust.cluster, serial, entries).unwrap().text().to_string()
    }
}

/// Returns how long the addition, the removal and the returning node have taken.
fn add_and_remove_among_sixteen(loaded: &[usize]) -> Option<[Duration; 3]> {
    let mut cluster = Cluster::initialized(16, 15)?;
    cluster.daemons[14].stop().unwrap();
    let (mut times, mut added) = ([Duration::ZERO; 3], None);
    cluster.during_streams(loaded, &mut || {
        let began = Instant::now();
        let needs = cluster.with_hosts(0, "apply", 0..16).unwrap();
        times[0] = began.elapsed();
        assert!(
            needs.starts_with("add p: 10.77.0.16 10.77.1.16, tunnel 10.78.0.16/32\n"),
            "{needs}"
        );
        assert!(
            needs.contains("on 14 of 16 nodes") && needs.contains("a member: o p\n"),
            "{needs}"
        );
        let daemon = added.insert(cluster.install(15, &needs));
        let peers_up =
            |status: &Status| status.peers.iter().filter(|peer| peer.state == State::Up).count();
        daemon.wait_for("its peers", |status| peers_up(status) == 14).unwrap();

        let began = Instant::now();
        let done = cluster.with_hosts(5, "apply", (0..16).filter(|&node| node != 13)).unwrap();
        times[1] = began.elapsed();
        assert!(done.starts_with("remove n\n"), "{done}");
        assert!((0..13).all(|node| !cluster.peer_names(node).contains('n')));
    });
    cluster.wait_for_event(13, "peer a: the peer has removed this node");
    assert!(cluster.peer_names(0).starts_with("bcd") && cluster.status(0).peers[0].handshakes == 1);

    cluster.restart(14);
    let began = Instant::now();
    cluster.wait_for_serial(14, 2);
    times[2] = began.elapsed();
    assert_eq!(cluster.peer_names(14), "abcdefghijklmp");
    println!(
        "added in {:?}, removed in {:?}, and dropped by the returning node in {:?}",
        times[0], times[1], times[2]
    );
    Some(times)
}

#[test]
fn one_command_adds_or_removes_a_node_and_no_other_channel_notices() {
    add_and_remove_among_sixteen(&[0, 5, 9]);
}

#[test]
#[ignore = "make soak"]
fn sixteen_loaded_nodes_have_a_new_list_within_two_seconds() {
    let Some(times) = add_and_remove_among_sixteen(&Vec::from_iter((0..13).chain([0]))) else {
        return;
    };
    assert!(times.iter().all(|&time| time < Duration::from_secs(2)));
}

#[test]
fn forged_old_and_oversized_lists_change_nothing() {
    let Some(mut cluster) = Cluster::initialized(3, 3) else { return };
    let unsigned = cluster.read("out/peers.toml");
    cluster.with_hosts(0, "apply", 0..3).unwrap();
    let old = cluster.read("out/peers.toml");
    let dry = cluster.with_hosts(0, "apply --dry-run", 0..2).unwrap();
    assert_eq!((&*dry, cluster.read("out/peers.toml")), ("remove c\n", old.clone()));
    assert!(
        cluster.with_hosts(0, "apply", 1..3).unwrap_err().to_string().contains("lacks this node")
    );
    cluster.with_hosts(0, "apply", 0..2).unwrap();

    let strangers = cluster.sign(&old, 9, Some(AdminKey::generate(&mut rand::rng())));
    for (text, cause) in [
        (old.clone(), "its list 1 is not newer than this node's list 2"),
        (unsigned, "it is not signed"),
        (old.replace("serial 1", "serial 9"), "changed since it was signed"),
        (strangers, "not among this node's `admin_keys`"),
        (old.clone() + &"#\n".repeat(9 << 20), "over the limit"),
    ] {
        if text.len() < 2000 {
            let refusal = cluster.set_list(1, &text).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
        fs::write(cluster.lab.file("b/peers.toml"), text).unwrap();
        let summary = cluster.ctl(1, "reload");
        assert!(summary.contains(cause), "{summary}");
        cluster.restart(1);
        assert_eq!((cluster.peer_names(1), serial(&cluster.status(1))), ("a".into(), 2));
    }
    // An old copy of the daemon's own file is written over.
    fs::write(cluster.lab.file("b.toml.members"), &old).unwrap();
    cluster.ctl(1, "reload");
    assert_eq!(cluster.peer_names(1), "a");
    assert_eq!(cluster.read("b.toml.members"), cluster.read("out/peers.toml"));
}

#[test]
fn a_peer_cannot_spread_a_list_that_it_has_signed_itself_and_of_two_with_one_serial_one_wins() {
    let Some(cluster) = Cluster::initialized(3, 3) else { return };
    cluster.with_hosts(0, "apply", 0..3).unwrap();
    let (list, trusted) = (cluster.read("out/peers.toml"), cluster.read("c/cluster.pub"));
    let own_key = AdminKey::generate(&mut rand::rng());
    let both = trusted.replace("[\"", &format!("[\"{}\", \"", own_key.public_key()));
    fs::write(cluster.lab.file("c/cluster.pub"), both).unwrap();
    cluster.ctl(2, "reload");
    cluster.set_list(2, &cluster.sign(&list, 99, Some(own_key))).unwrap();
    cluster.wait_for_event(0, "cannot take membership list 99 from c: it is signed by");
    assert_eq!(serial(&cluster.status(0)), 1);

    // When that key is withdrawn, any list by the right one is newer.
    fs::write(cluster.lab.file("c/cluster.pub"), trusted).unwrap();
    cluster.ctl(2, "reload");
    cluster.wait_for_serial(2, 1);

    let mut rivals = ["# x\n", "# y\n"].map(|end| cluster.sign(&(list.clone() + end), 2, None));
    rivals.sort_by_key(|text| SignedList::parse(text).unwrap().id());
    cluster.set_list(0, &rivals[0]).unwrap();
    cluster.wait_for_serial(1, 2);
    cluster.set_list(1, &rivals[1]).unwrap();
    cluster.wait_for_event(0, "two different lists have that serial");
    assert_eq!(cluster.read("a.toml.members"), rivals[1]);
}

#[test]
fn a_block_outlasts_later_lists_and_a_restart_and_says_so() {
    let Some(mut cluster) = Cluster::initialized(4, 3) else { return };
    let said = cluster.ctl(0, "peer remove c");
    assert!(
        said.contains("on this node only") && said.contains("later lists do not lift"),
        "{said}"
    );
    let done = cluster.with_hosts(0, "apply", 0..4).unwrap();
    assert!(done.contains("blocked here, and were not asked: c"), "{done}");
    cluster.ctl(1, "peer remove d");
    cluster.restart(0);
    assert_eq!([0, 1].map(|node| cluster.peer_names(node)), ["bd", "ac"]);
    cluster.assert_refused(0, "peer add z --address 10.77.0.9", "come from the signed list");
    cluster.ctl(0, "peer add c");
    cluster.send(0, 2, 1000);

    let names = "10.78.0.1 a.senic\n10.78.0.2 b.senic\n10.78.0.3 c.senic\n10.78.0.4 d.senic\n";
    assert_eq!(cluster.ctl(0, "hosts"), names);
    cluster.sh(0, "ping -c 1 -W 5 10.78.0.3");
}

#[test]
fn a_cluster_without_a_cluster_file_adopts_the_list_with_no_channel_lost() {
    let Some(cluster) = Cluster::wired(senic_lab::Layout { nodes: 3, ..switched() }) else {
        return;
    };
    let cluster = cluster.start(|_| Setup::new("auto", ""));
    let line = |node: &senic_lab::Node| {
        format!("{} {} {} {}\n", node.name, node.addresses[0], node.addresses[1], node.public_key)
    };
    let run = |command: &str, members: usize| {
        let [hosts, out] = ["hosts", "out"].map(|name| cluster.lab.file(name));
        fs::write(&hosts, String::from_iter(cluster.lab.nodes[..members].iter().map(line)))
            .unwrap();
        cluster.lab.nodes[0].run(&format!(
            "cluster {command} {} --out {}",
            hosts.display(),
            out.display()
        ))
    };
    cluster.under_load(|| {
        run("init", 3).unwrap();
        assert!(run("apply", 3).unwrap_err().to_string().contains("this node has no"));
        fs::copy(cluster.lab.file("out/cluster.pub"), cluster.lab.file("cluster.pub")).unwrap();
        (0..3).for_each(|node| _ = cluster.ctl(node, "reload"));
        run("apply", 2).unwrap();
        // The list takes the place of the `[[peer]]` entries in the main file too.
        cluster.ctl(1, "reload");
        assert_eq!([0, 1].map(|node| cluster.peer_names(node)), ["b", "a"]);
    });
}
