//! Tests that the benchmark runs and reports results. No test here judges a speed.

#![cfg(test)]

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use senic_lab::{Lab, Layout};
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_senic-bench");

/// Each test holds this mutex, because one benchmark's threads would starve another's.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Runs a quick benchmark with the arguments in `words`. Returns "SYSTEM METRIC" for each result
/// whose median is above zero.
fn measured(command: &mut Command, words: &str) -> Vec<String> {
    let output = command
        .args(["--quick", "--json"])
        .args(words.split(' '))
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let results = report["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|result| result["median"].as_f64() > Some(0.0));
    results
        .map(|result| ["system", "metric"].map(|key| result[key].as_str().unwrap()).join(" "))
        .collect()
}

#[test]
fn a_client_and_a_server_measure_over_their_rails_and_draw_the_results() {
    let _exclusive = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    if senic_lab::skipped() {
        return;
    }
    let lab = Lab::wired(Layout::default()).unwrap();
    let mut server = lab.nodes[1].serve(&format!("{BENCH} --server --rail r0,r1"), 7363).unwrap();
    let [chart, plot] = ["chart.svg", "plot.svg"].map(|name| lab.file(name).display().to_string());
    let words = format!(
        "latency bulk --client 10.77.0.2 --rail r0,r1 --case 64B,mtu1500 --system senic-daemon,tcp-tls --chart {chart} --percentiles {plot}"
    );
    let results = measured(&mut lab.nodes[0].command(BENCH), &words);
    for system in ["senic-daemon", "tcp-tls"] {
        for metric in ["rtt_p50_us", "rtt_p99_us", "gbit_s", "cpu_s_gb"] {
            assert!(results.contains(&format!("{system} {metric}")), "{results:?}");
        }
        assert!(
            [&chart, &plot]
                .iter()
                .all(|file| std::fs::read_to_string(file).unwrap().contains(system))
        );
    }
    assert!(server.finish(Duration::from_secs(20)).unwrap().0.success());
}

#[test]
fn each_scheme_delivers_its_messages() {
    let _exclusive = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    if !senic_lab::skipped() {
        let (schemes, metrics_of_each) = (3, 3);
        let results = measured(&mut Command::new(BENCH), "schemes --case 256KiB");
        assert_eq!(results.len(), schemes * metrics_of_each);
    }
}

#[test]
fn a_stream_outlives_the_upgrades_of_both_its_ends() {
    let _exclusive = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    if !senic_lab::skipped() {
        let results = measured(&mut Command::new(BENCH), "upgrade --case 1-channel");
        assert_eq!(results, ["senic-daemon stall_ms"]);
    }
}

#[test]
fn each_copy_and_each_python_program_delivers_its_bytes() {
    let _exclusive = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    if !senic_lab::skipped() {
        let results = measured(&mut Command::new(BENCH), "copy python --case 1-node,64B");
        let python =
            ["senic-python", "senic-daemon", "python-ssl"].map(|it| format!("{it} rtt_p50_us"));
        assert!(results[0] == "senic-cp seconds" && results[1..] == python, "{results:?}");
    }
}
