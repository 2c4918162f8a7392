//! Access rules: which users and peers may use a port, and what protection its channels must have.

use std::io::{self, ErrorKind, Read};

use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};
use senic::{Options, Protection};
use senic_ipc::admin::Admin;
use senic_ipc::control::Request;
use senic_lab::{Layout, Pattern, Tap, Transfer};

use crate::{Cluster, MIB, SOON, assert_fails, switched};

/// Runs `work` on a thread whose uid and gid are `user`, and whose only supplementary group is
/// `group`.
fn as_user<T: Send>(user: u32, group: u32, work: impl FnOnce() -> T + Send) -> T {
    let work = || {
        set_thread_groups(&[Gid::from_raw(group)]).unwrap();
        set_thread_gid(Gid::from_raw(user))
            .and_then(|()| set_thread_uid(Uid::from_raw(user)))
            .unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Returns the kind of a result's error, or `None` if the result is a success.
fn error_kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

const DENIED: Option<ErrorKind> = Some(ErrorKind::PermissionDenied);

#[test]
fn users_reach_only_their_ports_and_only_administrators_change_anything() {
    let settings = "admin_group = 4000\nlimits.channels_per_user = 2\n[[access]]\nports = [7, \"10-19\"]\nusers = \"daemon\"\ngroups = [3000]";
    let Some(cluster) = Cluster::running(Layout::default(), settings) else { return };
    let [a, b] = [0, 1].map(|node| cluster.lab.nodes[node].client());
    let listener = b.listen(15).unwrap();
    for (user, group, expected) in [(1, 1, None), (2000, 3000, None), (2000, 4000, DENIED)] {
        as_user(user, group, || {
            assert_eq!(error_kind(a.listen(10 + user as u16 % 9)), expected);
            assert_eq!(error_kind(a.connect("b", 15)), expected);
            assert_eq!(error_kind(a.listen(group as u16)), None);
            for command in [Admin::Reload, Admin::Rotate, Admin::ListRules] {
                assert_eq!(
                    error_kind(a.ask(&Request::Admin(command)).unwrap().reply()),
                    DENIED.filter(|_| group != 4000)
                );
            }
        });
    }
    let [first, second] = [(); 2].map(|()| listener.accept().unwrap());
    assert_eq!((first.peer(), first.peer_uid(), first.peer_user()), ("a", Some(1), Some("daemon")));
    assert_eq!((second.peer_uid(), second.peer_user()), (Some(2000), None));

    // Two other users own the accepting ends, one each, so that only the connecting user reaches
    // the channel limit.
    let _listeners =
        [5001, 5002].map(|user| as_user(user, user, || b.listen(user as u16).unwrap()));
    as_user(5000, 5000, || {
        let _held = [5001, 5002].map(|port| a.connect("b", port).unwrap());
        assert_eq!(error_kind(a.connect("b", 5001)), Some(ErrorKind::QuotaExceeded));
        let listeners: Vec<_> = (6000..6100).map(|port| a.listen(port)).collect();
        assert_eq!(
            listeners.into_iter().map(error_kind).next_back(),
            Some(Some(ErrorKind::QuotaExceeded))
        );
    });
    as_user(5003, 5003, || {
        let unread: Vec<_> = (0..100).map(|_| a.ask(&Request::Status).unwrap()).collect();
        assert_eq!(error_kind(unread[99].reply()), Some(ErrorKind::QuotaExceeded));
    });

    let earlier_listener = as_user(5004, 5004, || a.listen(20).unwrap());
    cluster.edit(0, "10-19", "10-20");
    assert_eq!([error_kind(earlier_listener.accept()), error_kind(a.listen(20))], [DENIED, None]);
}

#[test]
fn a_port_admits_only_the_peers_that_its_rule_and_its_listener_name() {
    let settings = "[[access]]\nports = 7\npeers = [\"c\"]";
    let Some(cluster) = Cluster::running(Layout { nodes: 3, ..switched() }, settings) else {
        return;
    };
    let [a, b, c] = &cluster.lab.nodes[..] else { panic!() };
    let _listener = b.client().listen(7).unwrap();
    assert_eq!([a, c].map(|node| error_kind(node.client().connect("b", 7))), [DENIED, None]);

    cluster.assert_refused(1, "listen 8 --from d", "no peer is named \"d\"");
    let mut listener = b.ctl(&["listen", "8", "--from", "a"]).unwrap();
    cluster.daemons[1].wait_for("the listener", |status| status.listeners.contains(&8)).unwrap();
    cluster.assert_refused(2, "send b 8", "that port does not admit this node");
    cluster.ctl(0, "send b 8");
    assert!(listener.finish(SOON).unwrap().1.contains("from a, user 0 (root)"));
}

#[test]
fn a_channel_is_unencrypted_only_where_the_receiver_allows_it() {
    let Some(cluster) = Cluster::running(Layout { rails: 1, ..switched() }, "#") else { return };
    cluster.edit(1, "#", "[[access]]\nports = 7\nprotection = \"authenticate\"");
    let ([a, b], flags) = (&cluster.lab.nodes[..] as &[_], ["--protection", "authenticate"]) else {
        panic!()
    };
    let start = |port, flags| Transfer::start(a, b, &cluster.daemons[1], port, flags).unwrap();
    assert_fails(&mut start(8, &flags).sender, SOON, "that port takes only encrypted channels");
    start(7, &flags).run(8 * MIB, |_| {}).unwrap();

    let listener = b.client().listen(7).unwrap();
    for protection in [Protection::Authenticate, Protection::Encrypt] {
        let mut sender =
            a.client().connect_with("b", 7, &Options::default().protection(protection)).unwrap();
        let tap = Tap::open(&cluster.lab.switch().unwrap().namespace, "n1r0", true).unwrap();
        let (message, mut receiver) = (Pattern::piece(0, 700), listener.accept().unwrap());
        sender.send(message).and_then(|()| receiver.read_exact(&mut [0; 700])).unwrap();
        let packet = tap
            .overhear(a.endpoint(0).unwrap().1, |packet| (700..1000).contains(&packet.len()))
            .unwrap();
        assert_eq!(
            packet.windows(700).any(|bytes| bytes == message),
            protection == Protection::Authenticate
        );
        assert_eq!(receiver.protection(), protection);
    }
}
