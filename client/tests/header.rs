//! Checks that `include/senic.h` matches the C API's source.

#![cfg(test)]

use std::path::Path;

/// With `SENIC_WRITE_HEADER=1`, this test regenerates the header first.
#[test]
fn the_c_header_is_what_cbindgen_makes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let (mut generated, file) = (Vec::new(), folder.join("include/senic.h"));
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/c/mod.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("SENIC_WRITE_HEADER").is_some() {
        std::fs::write(&file, &generated).unwrap();
    }
    assert!(std::fs::read(file).unwrap() == generated, "run this test with SENIC_WRITE_HEADER=1");
}
