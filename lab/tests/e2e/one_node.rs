//! What a program can do with its own node alone: channels to its name, free ports, names, and signals.

use std::io::{ErrorKind, Read, Write};

use senic_lab::{Layout, Pattern, binary};

use crate::{Cluster, MIB, source};

#[test]
fn a_channel_to_the_nodes_own_name_is_like_any_other_and_outlasts_an_upgrade() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let client = cluster.lab.nodes[0].client();
    let (listener, for_b) =
        (client.listen_any().unwrap(), client.listen_with(None, Some(vec!["b".into()])).unwrap());
    assert!(listener.port() >= 49152 && listener.port() != for_b.port());
    assert_eq!(client.connect("a", 1).err().unwrap().kind(), ErrorKind::ConnectionRefused);
    assert!(client.connect("a", for_b.port()).is_err());
    cluster.send(0, 0, 32 * MIB);

    let (mut near, mut far) =
        (client.connect("a", listener.port()).unwrap(), listener.accept().unwrap());
    assert_eq!((near.peer(), far.peer(), far.peer_uid()), ("a", "a", Some(0)));
    near.write_all(Pattern::piece(0, 1000)).unwrap();
    cluster.during_a_stream([0, 0], 10_000, || cluster.upgrade(0));
    drop(near);
    let mut received = Vec::new();
    assert_eq!(far.read_to_end(&mut received).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(received, Pattern::piece(0, 1000));
    drop(far);
    cluster.daemons[0].wait_for("no channel", |status| status.channels == 0).unwrap();
}

#[test]
fn a_c_program_learns_the_names_and_has_signals_interrupt_only_the_waits_that_ask_for_it() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let (program, library) = (cluster.lab.file("one_node"), binary("libsenic.so").unwrap());
    let [code, headers] = ["lab/tests/e2e/one_node.c", "client/include"].map(source);
    let [program, library, socket] =
        [&program, &library, &cluster.lab.nodes[0].socket].map(|it| it.display());
    let script = format!(
        "cc -Wall -Werror -I{headers} -o {program} {code} {library}; SENIC_SOCKET={socket} {program}"
    );
    assert_eq!(cluster.sh(0, &script), "a has the peer b\n");
}
