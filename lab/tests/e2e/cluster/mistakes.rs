//! Each common mistake is named for what it is.

use senic_lab::{Layout, Setup, binary};

use crate::{Cluster, switched};

impl Cluster {
    /// What `senicd --check` and then `senicctl doctor` say of a configuration, with their exit statuses.
    fn check_and_doctor(&self, node: usize, config: &str) -> [String; 2] {
        let file = self.lab.save_config(node, config).unwrap();
        [("senicd", "--check"), ("senicctl", "doctor")].map(|(program, command)| {
            let (program, file) = (binary(program).unwrap(), file.display());
            self.sh(
                node,
                &format!("{} {command} --config {file} 2>&1 || echo failed", program.display()),
            )
        })
    }
}

#[track_caller]
fn assert_says(text: &str, words: &str, has_failed: bool) {
    assert!(text.contains(words) && text.ends_with("failed\n") == has_failed, "{text}");
}

fn swap_b_and_c(config: &str) -> String {
    config.replace(".2\"", ".x\"").replace(".3\"", ".2\"").replace(".x\"", ".3\"")
}

#[test]
fn swapped_addresses_are_not_blamed_on_the_keys() {
    for auth in ["", "secret_file = 'secret'"] {
        let Some(mut cluster) = Cluster::wired(Layout { nodes: 3, ..switched() }) else { return };
        cluster.ctl(0, &format!("key generate --secret {}", cluster.lab.file("secret").display()));
        let config = |node| cluster.lab.config(node, &Setup::new("auto", auth));
        let [check, doctor] = cluster.check_and_doctor(1, &swap_b_and_c(&config(1)));
        assert_says(&check, "the addresses of b and c are swapped", false);
        assert_says(&doctor, "the addresses of b and c are swapped", true);

        let configs = [swap_b_and_c(&config(0)), config(1), config(2)];
        cluster.daemons =
            (0..3).map(|node| cluster.lab.start(node, &configs[node]).unwrap()).collect();
        cluster
            .wait_for_event(0, "this node lists c's address for b; are their addresses swapped?");
        cluster.wait_for_event(
            1,
            "a lists this node's address for c; are their addresses swapped there?",
        );
        assert_says(
            &cluster.check_and_doctor(0, &configs[0])[1],
            "are their addresses swapped?",
            false,
        );
    }
}

#[test]
fn check_and_doctor_name_a_copied_name_a_used_port_a_firewall_and_a_missing_tunnel_address() {
    let Some(mut cluster) = Cluster::wired(Layout::default()) else { return };
    let config = cluster.lab.config(1, &Setup::new("auto", "").with_tunnel());
    for said in cluster.check_and_doctor(1, &config.replacen("name = \"b\"", "name = \"a\"", 1)) {
        assert_says(&said, "`name` is a, but the key is b's", true);
    }
    for said in cluster.check_and_doctor(1, &config.replacen("tunnel_ips", "# tunnel_ips", 1)) {
        assert_says(&said, "the tunnel cannot reach a", false);
    }

    let bind = || Ok(std::net::UdpSocket::bind("0.0.0.0:7364")?);
    let other_program = cluster.lab.nodes[1].namespace().unwrap().run(bind).unwrap();
    assert_says(&cluster.check_and_doctor(1, &config)[1], "port 7364 is in use on 10.77.0.2", true);
    let refusal = cluster.lab.start(1, &config).err().unwrap().to_string();
    assert!(refusal.contains("another program or another senicd has the port"), "{refusal}");
    drop(other_program);

    for (policy, rules, is_dropped) in [
        ("accept", "iifname r1 udp dport 7000-8000 counter drop", true),
        ("accept", "jump more;", true),
        ("drop", "iif lo accept; tcp dport { 22, 7364 } accept; ip saddr 10.9.0.0/16 accept", true),
        ("drop", "ip saddr 10.77.0.0/16 udp dport { 53, 7364 } accept", false),
        ("drop", "ct state established,related accept", false),
        ("drop", "ether saddr 02:00:00:00:00:01 accept", false),
        ("accept", "meta mark 7 drop; udp dport != 7364 drop; tcp dport 7364 drop", false),
    ] {
        let chains = format!(
            "chain more {{ meta l4proto udp reject; }}; chain in {{ type filter hook input priority 0; policy {policy}; {rules}; }};"
        );
        cluster.sh(1, &format!("nft 'flush ruleset; table inet f {{ {chains} }}'"));
        let words = if is_dropped { "firewall drops udp port 7364" } else { "no nftables rule" };
        assert_says(&cluster.check_and_doctor(1, &config)[1], words, is_dropped);
    }

    let config = config.replace("\"auto\"", "\"xdp\"");
    cluster.daemons.push(cluster.lab.start(1, &config).unwrap());
    let [_, doctor] = cluster.check_and_doctor(1, &config);
    assert_says(&doctor, "is the running senicd's", false);
    assert!(
        !doctor.contains("xdp off") && doctor.contains("the running senicd has port 7364"),
        "{doctor}"
    );
    let key = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=";
    let said = cluster.ctl(1, &format!("peer add z --address 10.77.0.9 --public-key {key}"));
    assert!(said.contains("warning: the tunnel cannot reach z"), "{said}");
}
