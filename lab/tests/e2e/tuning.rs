//! Several workers on a rail, and the options of the `xdp` backend.

use senic_lab::{Layout, Setup};

use crate::{Cluster, MIB};

/// Returns a setup with `count` workers on each rail. If the machine has too few cores, workers
/// share one, which changes nothing but their speed.
fn workers(backend: &'static str, count: usize) -> Setup {
    let cores = senic_host::allowed_cores().unwrap().into_iter().cycle().take(count);
    Setup::new(backend, format!("cores = {:?}", Vec::from_iter(cores)))
        .with_rail(format!("workers = {count}"))
}

#[test]
fn each_worker_of_a_rail_has_a_path_that_carries_part_of_one_stream() {
    for (ipv6, nodes) in [
        (false, [("xdp", 2), ("xdp", 2)]),
        (true, [("xdp", 3), ("udp", 2)]),
        (false, [("udp", 1), ("xdp", 2)]),
    ] {
        let layout = Layout { rails: 1, queues: 4, ipv6, ..crate::switched() };
        let Some(cluster) = Cluster::wired(layout) else { return };
        let cluster = cluster.start(|node| workers(nodes[node].0, nodes[node].1));
        let paths = nodes[0].1.max(nodes[1].1);
        cluster.wait_for_paths(paths);
        cluster.shape_all(400);
        let split = cluster.split(&[]);
        assert!(split.iter().all(|&share| share > 0), "{nodes:?}: {split:?}");
        cluster.send(1, 0, 8 * MIB);
        let workers = Vec::from_iter(cluster.paths(0).iter().map(|path| path.worker));
        assert!((0..nodes[0].1).all(|worker| workers.contains(&worker)), "{workers:?}");
        assert_eq!(cluster.status(0).rails[0].cores.len(), nodes[0].1);
    }
}

#[test]
fn a_rail_changes_its_number_of_workers_under_load() {
    let Some(cluster) = Cluster::wired(Layout { queues: 2, ..Layout::default() }) else { return };
    let cluster = cluster.start(|_| workers("xdp", 2));
    cluster.wait_for_paths(4);
    cluster.under_load(|| {
        for (old, new) in [("workers = 2", "workers = 1"), ("workers = 1", "workers = 2")] {
            (0..2).for_each(|node| cluster.edit(node, old, new));
            cluster.wait_for_paths(if new.ends_with('1') { 3 } else { 4 });
        }
    });
}

#[test]
fn missing_queues_or_huge_pages_are_reported_with_the_fix() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let start_error = |setup| {
        cluster.lab.start(0, &cluster.lab.config(0, &setup)).err().map(|error| error.to_string())
    };
    assert!(
        start_error(workers("xdp", 2))
            .unwrap()
            .contains("fewer receive queues (1) than workers; raise them")
    );
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let has_no_huge_pages =
        memory.lines().any(|line| line.starts_with("HugePages_Total") && line.ends_with(" 0"));
    match start_error(Setup::new("xdp", "").with_rail("huge_pages = true")) {
        Some(message) => assert!(message.contains("raise `sysctl vm.nr_hugepages`"), "{message}"),
        None => assert!(!has_no_huge_pages),
    }
}

#[test]
fn napi_threads_and_busy_polling_carry_a_stream_and_a_stop_undoes_them() {
    let Some(cluster) = Cluster::wired(Layout { rails: 1, ..Layout::default() }) else { return };
    // Without GRO, veth has no NAPI instance to run in a thread.
    (0..2).for_each(|node| _ = cluster.sh(node, "ethtool -K r0 gro on"));
    let option = ["threaded_napi = true", "busy_poll = true"];
    let mut cluster = cluster.start(|node| Setup::new("xdp", "").with_rail(option[node]));
    cluster.send(0, 1, 16 * MIB);
    cluster.send(1, 0, 16 * MIB);
    let pinned = "for name in $(grep -ls '^napi/r0-' /proc/[0-9]*/comm); do grep Cpus_allowed_list ${name%comm}status; done";
    let core = cluster.status(0).rails[0].cores[0];
    assert!(cluster.sh(0, &format!("{pinned} || true")).contains(&format!("\t{core}\n")));
    assert_eq!(cluster.sh(0, "cat /sys/class/net/r0/threaded"), "1\n");
    cluster.daemons[0].stop().unwrap();
    assert_eq!(cluster.sh(0, "cat /sys/class/net/r0/threaded"), "0\n");
}

#[test]
fn a_worker_without_a_transmit_queue_is_refused() {
    let Some(cluster) = Cluster::wired(Layout { queues: 2, ..Layout::default() }) else { return };
    cluster.sh(0, "ethtool -L r0 tx 1");
    let start_error =
        cluster.lab.start(0, &cluster.lab.config(0, &workers("xdp", 2))).err().unwrap();
    assert!(
        start_error.to_string().contains("fewer transmit queues (1) than workers"),
        "{start_error}"
    );
}
