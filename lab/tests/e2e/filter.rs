//! Packet filter rules, with and without XDP. Node 1 has the rules, and node 0 sends the traffic.

use std::fmt::Write;
use std::net::Ipv4Addr;

use senic_ipc::admin::{Admin, ListedRule, RuleList};
use senic_ipc::control::{Request, read_document};
use senic_ipc::status::State;
use senic_lab::{Layout, Setup, wait_until};

use crate::{Cluster, SOON};

impl Cluster {
    /// Returns the filter rules of node 1.
    pub(crate) fn rules(&self) -> Vec<ListedRule> {
        let (_, mut files) = self.lab.nodes[1]
            .client()
            .ask(&Request::Admin(Admin::ListRules))
            .unwrap()
            .reply()
            .unwrap();
        read_document::<RuleList>(files.pop().unwrap()).unwrap().rules
    }

    /// Returns whether a kernel ping, with these extra flags, gets from node 0 to node 1 and back
    /// on `r0`.
    pub(crate) fn can_ping(&self, flags: &str) -> bool {
        let command = format!("ping -c 1 -W 1 {flags} {}", self.lab.nodes[1].addresses[0]);
        self.lab.nodes[0].namespace().unwrap().sh(&command).is_ok()
    }

    /// Waits until node 0's path on `r0` is up or, for any other `state`, until it is not up.
    pub(crate) fn wait_for_first_path(&self, state: State) {
        let is_up = |status: &senic_ipc::status::Status| {
            status.peers[0].paths.iter().any(|path| path.rail == "r0" && path.state == State::Up)
        };
        self.daemons[0]
            .wait_for("the first path", |status| is_up(status) == (state == State::Up))
            .unwrap();
    }
}

#[test]
fn rules_apply_to_all_traffic_and_survive_a_reload_and_a_restart() {
    let families = [(false, "icmp"), (true, "icmpv6")];
    for (backend, (ipv6, icmp)) in
        ["xdp", "auto"].into_iter().flat_map(|backend| families.map(|family| (backend, family)))
    {
        let Some(cluster) = Cluster::wired(Layout { ipv6, ..Layout::default() }) else { return };
        let mut cluster = cluster.start(|_| Setup::new(backend, ""));
        let a = cluster.lab.nodes[0].addresses[0];
        cluster.ctl(1, &format!("filter deny {a}"));
        cluster.sh(0, "ip neigh flush dev r0");
        assert!(!cluster.can_ping(""));
        let is_resolved = || cluster.sh(0, "ip neigh show dev r0").contains("lladdr").then_some(());
        wait_until("the neighbour", SOON, is_resolved).unwrap();
        cluster.wait_for_first_path(State::Down);
        assert!(cluster.rules()[0].packets > 0 && cluster.status(1).drops["filtered"] > 0);

        cluster.edit(1, "\n[[rail]]", &format!("\n[[filter]]\naction = \"allow\"\nsource = \"{a}\"\nprotocol = \"{icmp}\"\n\n[[rail]]"));
        assert!(cluster.can_ping("") && cluster.can_ping("-s 5000"));
        cluster.assert_refused(
            1,
            &format!("filter remove {a} --protocol {icmp}"),
            "is the configuration's",
        );
        cluster.ctl(1, &format!("filter deny {a} --protocol {icmp} --for 1h"));

        cluster.daemons[1].stop().unwrap();
        cluster.daemons[1] = cluster.lab.start(1, &cluster.config(1)).unwrap();
        assert!(!cluster.can_ping(""));
        let seconds_left: Vec<_> = cluster.rules().iter().map(|rule| rule.expires_in_s).collect();
        assert!(matches!(seconds_left[..], [None, Some(3500..=3600)]), "{seconds_left:?}");

        cluster.ctl(1, &format!("filter deny {a} --protocol {icmp} --for 200ms"));
        wait_until("the expiry", SOON, || (!cluster.rules()[1].live).then_some(())).unwrap();
        assert!(cluster.can_ping(""));
        cluster.ctl(1, &format!("filter remove {a}"));
        cluster.assert_refused(1, &format!("filter remove {a}"), "there is no rule");
        cluster.wait_for_first_path(State::Up);
    }
}

#[test]
fn without_xdp_the_rules_filter_only_senics_own_port_and_status_says_so() {
    for (backend, other) in [("udp", "tcp"), ("tcp", "udp")] {
        let Some(cluster) = Cluster::wired(Layout::default()) else { return };
        let cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.ctl(1, &format!("filter deny 10.77.0.0/16 --protocol {other}"));
        cluster.ctl(1, "filter deny 10.77.0.0/24");
        cluster.wait_for_first_path(State::Down);
        assert!(cluster.can_ping(""));
        assert!(matches!(
            Vec::from_iter(cluster.rules().iter().map(|rule| rule.packets))[..],
            [0, (1..)]
        ));
        assert!(
            cluster
                .ctl(1, "status")
                .contains("r0 has no XDP, so the rules guard only senic's own port")
        );
        cluster.ctl(1, "filter allow 10.77.0.0/24 --port 7364");
        cluster.wait_for_first_path(State::Up);
    }
}

#[test]
fn a_hundred_thousand_prefixes_are_loaded_and_the_last_one_applies() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let mut list = String::from("\u{feff}# a block list\r\n");
    (0..99_999).for_each(|number| {
        write!(list, "{}/30\r\n", Ipv4Addr::from((100 << 24) + 8 * number)).unwrap()
    });
    let file = cluster.lab.file("list");
    std::fs::write(&file, list + "10.77.0.1").unwrap();
    cluster.ctl(1, &format!("filter deny --from-file {}", file.display()));
    assert_eq!((cluster.status(1).rules, cluster.can_ping("")), (100_000, false));
    cluster.ctl(1, &format!("filter remove --from-file {}", file.display()));
    assert_eq!((cluster.status(1).rules, cluster.can_ping("")), (0, true));

    std::fs::write(&file, "10.0.0.1\n10.0.0.300\n").unwrap();
    cluster.assert_refused(
        1,
        &format!("filter deny --from-file {}", file.display()),
        "list:2: \"10.0.0.300\": expected an IP",
    );
    assert_eq!(cluster.status(1).rules, 0);
}

#[test]
fn a_program_that_is_detached_from_outside_is_attached_again() {
    for (backend, logged) in [("xdp", "XDP program was detached"), ("auto", "removed from tc")] {
        let Some(cluster) = Cluster::wired(Layout::default()) else { return };
        let cluster = cluster.start(|_| Setup::new(backend, ""));
        cluster.ctl(1, "filter deny 10.77.0.0/16 --protocol icmp");
        let links = cluster.daemons[1].detach_programs().unwrap();
        assert_eq!(links, 2);
        let is_restored =
            || (cluster.daemons[1].log().matches(logged).count() == links).then_some(());
        wait_until("the log", SOON, is_restored).unwrap();
        cluster.send_both_ways(crate::MIB);
        assert!(!cluster.can_ping(""));
    }
}
