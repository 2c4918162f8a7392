//! Keeps the library mapped after libfabric has closed it.

fn main() {
    // libfabric calls `dlclose` on its providers at exit, while other threads may still be inside
    // them or have destructors of their thread-local variables to run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
