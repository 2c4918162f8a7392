//! Compiles the BPF programs, which the library embeds.

use std::env;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or("clang".into());
    // Debian keeps <asm/types.h> in a folder that clang does not search for BPF.
    let headers = format!("-I/usr/include/{}-linux-gnu", env::consts::ARCH);
    for (object, name, variant) in [
        ("steer", "steer", "-DMULTI_BUFFER"),
        ("steer-single-buffer", "steer", "-UMULTI_BUFFER"),
        ("bare", "bare", "-UMULTI_BUFFER"),
    ] {
        let status = Command::new(&clang)
            // Later instruction sets have atomic operations that Linux 5.10 lacks.
            .args(["-target", "bpf", "-mcpu=v2", variant])
            .args(["-O2", "-g", "-Wall", "-Wextra", "-Werror", &headers])
            .args(["-fdebug-compilation-dir=.", "-c", &format!("src/{name}.c"), "-o"])
            .arg(format!("{}/{object}.o", env::var("OUT_DIR")?))
            .status()
            .map_err(|error| {
                format!("cannot run {clang} ({error}); deploy/install-deps installs it")
            })?;
        status.success().then_some(()).ok_or(format!("clang could not compile src/{name}.c"))?;
    }
    Ok(())
}
