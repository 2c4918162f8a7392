//! The Python package: its own tests, the README's example, and the wheel.

use std::fs;
use std::path::Path;
use std::process::Command;

use senic_lab::Layout;

use crate::{Cluster, source};

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn run_readme_example(python: &mut Command) {
    let readme = fs::read_to_string(source("README.md")).unwrap();
    let example = readme.split("```").find_map(|block| block.strip_prefix("python")).unwrap();
    assert_eq!(run(python.args(["-c", example])), "a says b'hello'\n");
}

#[test]
fn the_package_passes_its_tests_and_runs_the_readme_example() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    // The environment of `lab/fetch-python-tools` has NumPy.
    let with_numpy = Some(source("target/python/bin/python")).filter(|it| Path::new(it).exists());
    let python = || cluster.lab.with_python_package(0, with_numpy.as_deref().unwrap_or("python3"));
    run(python()
        .unwrap()
        .arg(source("python/tests/test_senic.py"))
        .env("SENIC_SOCKET_OF_B", &cluster.lab.nodes[1].socket)
        .env("SENIC_PID_OF_B", cluster.daemons[1].pid().unwrap().to_string()));
    run_readme_example(&mut python().unwrap());
}

#[test]
#[ignore = "takes minutes; `make test-install` runs it"]
fn the_wheel_and_the_folder_install_into_a_fresh_environment() {
    let Some(cluster) = Cluster::running(Layout::default(), "") else { return };
    let wheel = fs::read_dir(source("target/wheels")).unwrap().next().unwrap().unwrap().path();
    for (name, package) in [("wheel", wheel), ("folder", source("python").into())] {
        let folder = cluster.lab.file(name);
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder));
        run(Command::new(folder.join("bin/pip")).arg("install").arg(package));
        let mut python = Command::new(folder.join("bin/python"));
        run_readme_example(
            python.current_dir(&folder).env("SENIC_SOCKET", &cluster.lab.nodes[0].socket),
        );
    }
}
