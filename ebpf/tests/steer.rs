//! The program's verdicts, by `BPF_PROG_TEST_RUN`.

#![cfg(test)]

use std::net::SocketAddr;

use aya::programs::{TestRun, TestRunOptions};
use senic_ebpf::{OBJECT, Program};
use senic_nic::frame::Headers;

const DROP: u32 = 1;
/// Also the verdict on a peer's packet, since there is no socket to redirect it to.
const PASS: u32 = 2;

fn frame(from: &str, to: &str) -> Vec<u8> {
    let [from, to] = [from, to].map(|address| ([0; 6], address.parse::<SocketAddr>().unwrap()));
    let headers = Headers::new(from, to).unwrap();
    let mut frame = vec![0; headers.size() + 40];
    headers.write(&mut frame);
    frame
}

#[test]
fn only_strangers_to_senics_own_address_and_port_are_dropped() {
    if senic_lab::skipped() {
        return;
    }
    let mut program =
        Program::load(7364, &["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap()), 1).unwrap();
    ["10.0.0.2", "fd00::2"].iter().for_each(|ip| program.add_peer(ip.parse().unwrap()).unwrap());
    let mut verdict = |frame: &[u8]| {
        let options = TestRunOptions { data_in: Some(frame), ..TestRunOptions::default() };
        program.xdp().unwrap().test_run(options).unwrap().return_value
    };
    for (from, to, expected) in [
        ("10.0.0.2:1", "10.0.0.1:7364", PASS),
        ("10.0.0.3:1", "10.0.0.1:7364", DROP),
        ("10.0.0.3:1", "10.0.0.1:53", PASS),
        ("10.0.0.3:1", "10.0.0.9:7364", PASS),
        ("[fd00::2]:1", "[fd00::1]:7364", PASS),
        ("[fd00::3]:1", "[fd00::1]:7364", DROP),
        ("[fd00::3]:1", "[fd00::1]:53", PASS),
        ("[fd00::3]:1", "[fd00::9]:7364", PASS),
    ] {
        assert_eq!(verdict(&frame(from, to)), expected, "{from} to {to}");
    }
    let stranger = frame("10.0.0.3:1", "10.0.0.1:7364");
    for (what, place, byte) in
        [("ARP", 13, 6), ("options", 14, 0x46), ("fragment", 21, 1), ("TCP", 23, 6)]
    {
        let mut changed = stranger.clone();
        changed[place] = byte;
        assert_eq!(verdict(&changed), PASS, "{what}");
    }
    assert!((34..42).all(|len| verdict(&stranger[..len]) == PASS));
    assert_eq!(program.strangers().unwrap(), 2);
}

#[test]
fn libbpf_loads_the_same_object() {
    if senic_lab::skipped() {
        return;
    }
    let object = libbpf_rs::ObjectBuilder::default().open_memory(OBJECT).unwrap().load().unwrap();
    assert_eq!(
        object.progs().map(|program| program.name().to_owned()).collect::<Vec<_>>(),
        ["senic"]
    );
}
