//! Runs the XDP program on crafted frames with `BPF_PROG_TEST_RUN`, and checks which it drops.

#![cfg(test)]

mod rules;
mod steering;

use aya::programs::{TestRun, TestRunOptions};
use senic_ebpf::{OBJECT, Program, SINGLE_BUFFER_OBJECT};
use senic_wire::{DropReason, RailId};

const XDP_DROP: u32 = 1;

/// The index of the loopback interface, on which a test run's frames appear to arrive.
const LOOPBACK: u32 = 1;

/// Loads both builds of the program, each with one rail and one peer. Returns no program if the
/// test must be skipped.
fn load() -> Vec<Program> {
    let load = |object| {
        let mut program = Program::load_object(object, 1).unwrap();
        let local = ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap());
        program.add_rail(RailId(3), LOOPBACK, &local, 7364..=7364).unwrap();
        ["10.0.0.2", "fd00::2"]
            .iter()
            .for_each(|ip| program.add_peer(ip.parse().unwrap()).unwrap());
        program
    };
    if senic_lab::skipped() { Vec::new() } else { [OBJECT, SINGLE_BUFFER_OBJECT].map(load).into() }
}

/// Runs the program on a frame, and returns why it was dropped, or `None` if it passed. The tests
/// register no AF_XDP socket, so an accepted senic packet passes too.
fn drop_reason(program: &mut Program, frame: &[u8]) -> Option<DropReason> {
    run(program, TestRunOptions { data_in: Some(frame), ..TestRunOptions::default() })
}

/// Runs the program, and returns the drop reason whose counter went up, if any.
fn run(program: &mut Program, options: TestRunOptions) -> Option<DropReason> {
    let before = DropReason::ALL.map(|reason| program.drops(reason));
    let is_dropped = program.xdp().unwrap().test_run(options).unwrap().return_value == XDP_DROP;
    let counted =
        DropReason::ALL.into_iter().find(|&reason| program.drops(reason) > before[reason as usize]);
    assert_eq!(is_dropped, counted.is_some());
    counted
}

#[test]
fn libbpf_loads_the_same_object() {
    if senic_lab::skipped() {
        return;
    }
    let object = libbpf_rs::ObjectBuilder::default().open_memory(OBJECT).unwrap().load().unwrap();
    assert!(object.progs().any(|program| program.name() == "senic"));
}
