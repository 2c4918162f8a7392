//! Runs the XDP and tc programs on crafted frames with `BPF_PROG_TEST_RUN`, and checks which they drop.

#![cfg(test)]

mod bypass;
mod rules;
mod steering;

use std::ops::{Deref, DerefMut};

use aya::programs::{TestRun, TestRunOptions};
use senic_ebpf::{OBJECT, Program, SINGLE_BUFFER_OBJECT};
use senic_wire::{DropReason, RailId};

const XDP_DROP: u32 = 1;
const TC_ACT_SHOT: u32 = 2;

/// The index of the loopback interface, on which a test run's frames appear to arrive.
const LOOPBACK: u32 = 1;

/// The loaded programs, and which of the two a test runs.
struct Filter {
    program: Program,
    is_tc: bool,
}

impl Deref for Filter {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl DerefMut for Filter {
    fn deref_mut(&mut self) -> &mut Program {
        &mut self.program
    }
}

/// Loads both builds of the XDP program and then the tc program, each with one rail and one peer.
/// Returns none if the test must be skipped.
fn load() -> Vec<Filter> {
    let load = |(object, is_tc)| {
        let mut program = Program::load_object(object, 1).unwrap();
        let local = ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap());
        program.add_rail(RailId(3), LOOPBACK, &local, 7364..=7364).unwrap();
        program.add_listeners(&local.map(|ip| (ip, 7364).into())).unwrap();
        ["10.0.0.2", "fd00::2"]
            .iter()
            .for_each(|ip| program.add_peer(ip.parse().unwrap()).unwrap());
        Filter { program, is_tc }
    };
    let builds = [(OBJECT, false), (SINGLE_BUFFER_OBJECT, false), (OBJECT, true)];
    if senic_lab::skipped() { Vec::new() } else { builds.map(load).into() }
}

/// Like [`load`], without the tc program.
fn load_xdp() -> Vec<Filter> {
    load().into_iter().filter(|filter| !filter.is_tc).collect()
}

/// Runs the program on a frame, and returns why it was dropped, or `None` if it passed. The tests
/// register no AF_XDP socket, so an accepted senic packet passes too.
fn drop_reason(program: &mut Filter, frame: &[u8]) -> Option<DropReason> {
    run(program, TestRunOptions { data_in: Some(frame), ..TestRunOptions::default() })
}

/// Runs the program, and returns the drop reason whose counter went up, if any.
fn run(program: &mut Filter, options: TestRunOptions) -> Option<DropReason> {
    let before = DropReason::ALL.map(|reason| program.drops(reason));
    // The kernel refuses a test run of a tc program on a long frame, or on a truncated IP header.
    let is_for_tc = |frame: &[u8]| {
        let shortest = match frame.get(12..14) {
            Some([0x08, 0x00]) => 34,
            Some([0x86, 0xdd]) => 54,
            _ => 14,
        };
        (shortest..3000).contains(&frame.len())
    };
    let is_dropped = match program.is_tc && options.data_in.is_some_and(is_for_tc) {
        true => {
            program.classifier().unwrap().test_run(options).unwrap().return_value == TC_ACT_SHOT
        }
        false => program.xdp().unwrap().test_run(options).unwrap().return_value == XDP_DROP,
    };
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
