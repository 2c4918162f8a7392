//! `senicctl cp`, `serve` and `connect`. Each node works in a folder that has its name.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::prelude::*;
use senic_lab::{Layout, Pattern, Process, binary, wait_until};

use crate::{Cluster, MIB, SOON, assert_fails, switched};

const LONG: Duration = Duration::from_secs(60);

/// Lists a folder's names, kinds, modes, times and link targets, and the checksums of its files.
const LISTING: &str =
    "find . -printf '%p %y %m %T@ %l\\n' | sort; find . -type f -exec cksum {} + | sort";

impl Cluster {
    /// Starts a shell script in a node's folder. `senicctl` is the build's, for that node's daemon.
    fn start_in_folder(&self, node: usize, script: &str) -> Process {
        let node = &self.lab.nodes[node];
        let (folder, programs) =
            (self.lab.file(&node.name), binary("senicctl").unwrap().with_file_name(""));
        fs::create_dir_all(&folder).unwrap();
        let script =
            format!("PATH={}:$PATH; cd {}; {script}", programs.display(), folder.display());
        let mut shell = node.command("sh");
        shell.args(["-ec", &script]).env("SENIC_SOCKET", &node.socket);
        Process::spawn(shell.stdout(Stdio::piped()).stderr(Stdio::piped())).unwrap()
    }

    /// Runs such a script, and returns its stdout.
    #[track_caller]
    fn in_folder(&self, node: usize, script: &str) -> String {
        let (mut shell, mut output) = (self.start_in_folder(node, script), Vec::new());
        shell.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
        let (status, errors) = shell.finish(LONG).unwrap();
        assert!(status.success(), "{script}\n{errors}");
        String::from_utf8_lossy(&output).into()
    }

    #[track_caller]
    fn assert_cp_fails(&self, arguments: &str, cause: &str) {
        assert_fails(
            &mut self.start_in_folder(0, &format!("senicctl cp {arguments}")),
            LONG,
            cause,
        );
    }

    /// Runs a command that listens on a node, which has no other listener.
    fn start_listener(&self, node: usize, command: &str) -> Process {
        let has = |count| {
            self.daemons[node].wait_for("the port", |status| status.listeners.len() == count)
        };
        has(0).unwrap();
        let server = self.start_in_folder(node, &format!("exec {command}"));
        has(1).unwrap();
        server
    }

    fn serve_folder(&self, node: usize) -> Process {
        self.start_listener(node, "senicctl serve . --from a")
    }

    /// Asserts that a folder on a node is like `data` on node 0.
    #[track_caller]
    fn assert_copied(&self, node: usize, folder: &str) {
        let list = |node, folder| self.in_folder(node, &format!("cd {folder}; {LISTING}"));
        assert_eq!(list(node, folder), list(0, "data"));
    }

    /// Makes `data` on node 0, with a file `big` of this size.
    fn make_data(&self, bytes: u64) {
        self.in_folder(
            0,
            "mkdir -p data/small; for n in $(seq 40); do seq $n 999 > data/small/$n; done",
        );
        Pattern::write(File::create(self.lab.file("a/data/big")).unwrap(), bytes).unwrap();
    }

    /// Waits until node 0 has sent this many bytes to all peers together, since its daemon started.
    fn wait_until_sent(&self, bytes: u64) {
        wait_until("the bytes", LONG, || (self.sent_to_all() >= bytes).then_some(())).unwrap();
    }

    fn sent_to_all(&self) -> u64 {
        self.status(0)
            .peers
            .iter()
            .flat_map(|peer| &peer.paths)
            .map(|path| path.traffic.tx_bytes)
            .sum()
    }
}

#[test]
fn cp_has_the_habits_of_cp_in_both_directions_and_skips_what_is_there() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let _server = cluster.serve_folder(1);
    cluster.make_data(3 * MIB + 1);
    cluster.in_folder(
        0,
        r#"cd data; mkdir empty locked; : > nothing; echo secret > locked/file; chmod 400 locked/file; chmod 500 locked
        echo x > "$(printf 'line\nbreak \377:')"; echo x > "$(printf %0255d 0)"; echo x > ./-r; chmod 751 ./-r
        ln -s small/1 link; ln -s /nowhere dangling; touch -d '1960-02-03 04:05:06.7' nothing
        truncate -s 100M sparse; echo middle >> sparse; truncate -s 200M sparse"#,
    );
    cluster.in_folder(
        0,
        "senicctl cp -r data b:; senicctl cp -r data/ b:renamed; senicctl cp -r b:data back",
    );
    [(1, "data"), (1, "renamed"), (0, "back")]
        .iter()
        .for_each(|&(node, it)| cluster.assert_copied(node, it));
    assert!(cluster.in_folder(1, "stat -c %b data/sparse").trim().parse::<u64>().unwrap() < 1000);

    let before = cluster.sent_to_all();
    cluster.in_folder(0, "echo more >> data/small/7; chmod 600 data/big; senicctl cp -r data b:");
    cluster.assert_copied(1, "data");
    assert!(cluster.sent_to_all() - before < MIB / 4);

    cluster.in_folder(
        0,
        "senicctl cp data/link b:one; senicctl cp data/small/2 data/small/3 b:data/empty",
    );
    cluster.in_folder(1, "test ! -L one; cmp one data/small/1; cmp data/empty/3 data/small/3");
    assert_eq!(cluster.in_folder(1, "ls -A"), "data\none\nrenamed\n");
    cluster.assert_cp_fails("data b:", "copy it with -r");
    cluster.assert_cp_fails("absent data/nothing b:", "absent: No such file");
    cluster.assert_cp_fails("b:absent .", "b: absent: No such file");
    cluster.assert_cp_fails("data/big data/nothing b:one", "Not a directory");
    cluster.assert_cp_fails("data/big z:", "z");
    cluster.in_folder(1, "test -f nothing");

    cluster.in_folder(0, "mkdir x y; echo 1 > x/f; echo 2 > y/f; touch -r x/f y/f; mkfifo fifo");
    cluster.in_folder(0, "senicctl cp x/f b:one; senicctl cp y/f b:one; senicctl cp -r x/. y/. b:");
    assert_eq!(cluster.in_folder(1, "cat one f"), "2\n2\n");
    cluster.assert_cp_fails("b:one fifo", "a FIFO or a socket is in its place");
    cluster.assert_cp_fails("b:one data/link", "the destination is a link");
}

#[test]
fn serve_keeps_to_its_folder_and_to_whom_it_admits() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    cluster.in_folder(0, "mkdir -p out/deeper; echo new > file; echo new > out/file");
    cluster.assert_cp_fails("file b:", "is `senicctl serve` running there?");
    cluster.in_folder(
        1,
        "mkdir served; echo secret > secret; ln -s .. served/out; ln -s ../secret served/file",
    );
    let server = cluster.start_listener(1, "senicctl serve served --from a --user root");
    let outside = cluster.lab.file("b").display().to_string();
    for path in ["..", "../new", "out", "out/new", &outside] {
        cluster.assert_cp_fails(&format!("file b:{path}"), "stay within it");
    }
    for path in ["../secret", "out/secret", "file", &format!("{outside}/secret")] {
        cluster.assert_cp_fails(&format!("b:{path} stolen"), "stay within it");
    }
    cluster.assert_cp_fails("-r out b:", "a link is in this folder's place");
    cluster.in_folder(0, "senicctl cp file b:; test ! -e stolen");
    assert_eq!(
        cluster.in_folder(1, "ls -A; cat secret served/file"),
        "secret\nserved\nsecret\nnew\n"
    );
    drop(server);

    for (flags, cause) in
        [("--from b", "b: "), ("--from a --user 77,bob", "does not admit the user root")]
    {
        let _server = cluster.start_listener(1, &format!("senicctl serve served {flags}"));
        cluster.assert_cp_fails("b:file stolen", cause);
    }
    let _server = cluster.start_listener(1, "senicctl serve served --from b --from a --read-only");
    cluster.assert_cp_fails("file b:other", "read-only");
    cluster.in_folder(0, "senicctl cp b:file fetched; cmp file fetched");
}

#[test]
fn a_full_disk_or_a_changing_source_fails_and_harms_nothing() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    cluster.make_data(16 * MIB);
    cluster.in_folder(
        1,
        "mkdir tight; mount -t tmpfs -o size=1M none tight; echo old | tee big > tight/big",
    );
    let _server = cluster.serve_folder(1);
    cluster.assert_cp_fails("data/big b:tight", "No space left");

    cluster.shape_all(50);
    let before = cluster.sent_to_all();
    let mut copy = cluster.start_in_folder(0, "exec senicctl cp data/big b:");
    cluster.wait_until_sent(before + MIB);
    copy.signal(Signal::SIGSTOP).unwrap();
    cluster.in_folder(0, "echo changed | dd of=data/big conv=notrunc status=none");
    copy.signal(Signal::SIGCONT).unwrap();
    assert_fails(&mut copy, LONG, "big: it has changed during the copy");
    assert_eq!(
        cluster.in_folder(1, "ls -A . tight; cat big tight/big"),
        ".:\nbig\ntight\n\ntight:\nbig\nold\nold\n"
    );
}

#[test]
fn several_nodes_get_what_is_sent_once_and_one_that_fails_is_left_out() {
    let Some(cluster) = Cluster::running(Layout { nodes: 4, ..switched() }, "") else { return };
    cluster.shape_all(100);
    cluster.make_data(24 * MIB);
    let mut servers = [1, 2, 3].map(|node| cluster.serve_folder(node));
    cluster.in_folder(0, "senicctl cp -r data b,c,d:first");
    (1..4).for_each(|node| cluster.assert_copied(node, "first"));
    let once = cluster.sent_to_all();
    assert!(once < 36 * MIB, "{once}");

    let mut copy = cluster.start_in_folder(0, "exec senicctl cp -r data b,c,d:second");
    cluster.wait_until_sent(once + 4 * MIB);
    servers[1].signal(Signal::SIGKILL).unwrap();
    assert_fails(&mut copy, LONG, "the copy has failed on c\n");
    [1, 3].into_iter().for_each(|node| cluster.assert_copied(node, "second"));
    cluster.in_folder(2, "test ! -e second/big");
    servers[1] = cluster.serve_folder(2);
    cluster.in_folder(0, "senicctl cp -r data b,c,d:second");
    (1..4).for_each(|node| cluster.assert_copied(node, "second"));
    assert_eq!(cluster.in_folder(1, "ls -A"), "first\nsecond\n");

    let before = cluster.sent_to_all();
    let mut copy = cluster.start_in_folder(0, "exec senicctl cp -r --timeout 2s data b,c,d:third");
    cluster.wait_until_sent(before + 4 * MIB);
    servers[1].signal(Signal::SIGSTOP).unwrap();
    assert_fails(&mut copy, LONG, "c: it has stalled");
    [1, 3].into_iter().for_each(|node| cluster.assert_copied(node, "third"));
}

/// Kills either side of a copy at `count` random moments, and runs the copy again after each.
fn kill_and_resume(count: usize) {
    const BYTES: u64 = 64 * MIB;
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    cluster.shape_all(500);
    cluster.make_data(BYTES / 2);
    cluster.in_folder(0, "mkdir data/parts; split -b 100k data/big data/parts/");
    let (mut server, mut rng, mut most_resent) =
        (cluster.serve_folder(1), SmallRng::seed_from_u64(1), 0);
    let delivered = || cluster.paths(1).iter().map(|path| path.traffic.rx_bytes).sum::<u64>();
    let mut uninterrupted = None;
    for round in 0..=count {
        cluster.in_folder(1, "rm -rf copy");
        let before = delivered();
        if round > 0 {
            let at = cluster.sent_to_all() + rng.random_range(0..BYTES);
            let mut copy = cluster.start_in_folder(0, "exec senicctl cp -r data b:copy");
            cluster.wait_until_sent(at);
            if round % 2 == 0 { &mut server } else { &mut copy }.signal(Signal::SIGKILL).unwrap();
            copy.finish(LONG).unwrap();
            if round % 2 == 0 {
                server = cluster.serve_folder(1);
            }
            // Whatever has its name is whole.
            cluster.in_folder(1, "[ ! -e copy ] || ! diff -rq copy ../a/data | grep differ");
        }
        // A copy that the kill has come too late for has made the folder, and `cp` would copy into that.
        let is_unfinished = cluster.in_folder(1, "ls -A") != "copy\n";
        cluster.in_folder(
            0,
            &format!("senicctl cp -r data{} b:copy", if is_unfinished { "" } else { "/." }),
        );
        cluster.assert_copied(1, "copy");
        let bytes = delivered() - before;
        most_resent = most_resent.max(bytes.saturating_sub(*uninterrupted.get_or_insert(bytes)));
    }
    println!("at most {:.1} MiB were sent a second time", most_resent as f64 / MIB as f64);
    assert!(most_resent <= 16 * MIB);
}

#[test]
fn a_copy_that_is_killed_goes_on_where_it_has_stopped() {
    kill_and_resume(4);
}

#[test]
#[ignore = "make soak"]
fn fifty_copies_that_are_killed_go_on_where_they_have_stopped() {
    kill_and_resume(50);
}

#[test]
fn what_is_left_of_a_copy_is_not_trusted_after_the_source_has_changed() {
    let Some(cluster) = Cluster::running(switched(), "") else { return };
    cluster.shape_all(100);
    cluster.make_data(16 * MIB);
    let _server = cluster.serve_folder(1);
    let copy = cluster.start_in_folder(0, "exec senicctl cp -r data b:");
    cluster.wait_until_sent(4 * MIB);
    drop(copy);
    cluster.in_folder(
        0,
        "echo changed | dd of=data/big conv=notrunc status=none; senicctl cp -r data b:",
    );
    cluster.assert_copied(1, "data");
}

#[test]
fn connect_joins_stdin_and_stdout_to_a_channel() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let listener = cluster.lab.nodes[1].client().listen(22).unwrap();
    for ends_cleanly in [true, false] {
        let mut connect = cluster.lab.nodes[0].ctl(&["connect", "b", "22"]).unwrap();
        let (mut input, mut output) =
            (connect.0.stdin.take().unwrap(), connect.0.stdout.take().unwrap());
        let (mut channel, mut word, mut reply) =
            (listener.accept().unwrap(), [0; 4], String::new());
        input.write_all(b"ping").and_then(|()| channel.read_exact(&mut word)).unwrap();
        channel.write_all(&word).unwrap();
        ends_cleanly.then(|| channel.shutdown().unwrap());
        drop(channel);
        output.read_to_string(&mut reply).unwrap();
        assert_eq!((&*reply, connect.finish(SOON).unwrap().0.success()), ("ping", ends_cleanly));
    }
}
