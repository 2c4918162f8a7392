//! With the `dpdk` feature, compiles the C side of that backend.

#[cfg(not(feature = "dpdk"))]
fn main() {}

#[cfg(feature = "dpdk")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    const SHIM: &str = "src/dpdk/shim.c";
    println!("cargo::rerun-if-changed={SHIM}");
    let found = pkg_config::Config::new().cargo_metadata(false).probe("libdpdk");
    let dpdk =
        found.map_err(|_| "the dpdk feature needs libdpdk-dev: `deploy/install-deps --dpdk`")?;
    let mut build = cc::Build::new();
    // DPDK's headers need the instruction set that it was built for.
    let flags = std::process::Command::new("pkg-config").args(["--cflags", "libdpdk"]).output()?;
    build.flags(String::from_utf8(flags.stdout)?.split_whitespace());
    build.file(SHIM).opt_level(2).try_compile("senic_dpdk")?;
    for folder in dpdk.link_paths {
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    // DPDK loads its drivers at run time, so only its core libraries are linked.
    for library in ["eal", "ethdev", "mbuf", "mempool"] {
        println!("cargo::rustc-link-lib=rte_{library}");
    }
    Ok(())
}
