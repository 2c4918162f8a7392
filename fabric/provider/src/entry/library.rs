//! The provider's entry point, and the functions that it needs from the libfabric that has loaded
//! it.
//!
//! Those are looked up at run time, so the provider builds without libfabric and fits any release.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::sync::OnceLock;

use super::{domain, info};
use crate::abi::*;
use crate::offer::NAME;

pub(super) struct Libfabric {
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    log_enabled: unsafe extern "C" fn(*const fi_provider, c_int, c_int) -> c_int,
    log: unsafe extern "C" fn(
        *const fi_provider,
        c_int,
        c_int,
        *const c_char,
        c_int,
        *const c_char,
        ...
    ),
    /// The address of the `fi_provider`, which libfabric writes to. It is never freed.
    provider: usize,
}

static LIBFABRIC: OnceLock<Option<Libfabric>> = OnceLock::new();

/// What libfabric calls when it has loaded the library. Null means that there is no provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    LIBFABRIC
        .get_or_init(Libfabric::find)
        .as_ref()
        .map_or(std::ptr::null_mut(), Libfabric::provider)
}

/// Every object has been closed by then, or the process is ending.
extern "C" fn cleanup() {}

/// The provider's version, which is senic's, in libfabric's encoding.
pub(super) fn version() -> u32 {
    let number = |digits: &str| digits.parse::<u32>().unwrap_or(0);
    number(env!("CARGO_PKG_VERSION_MAJOR")) << 16 | number(env!("CARGO_PKG_VERSION_MINOR"))
}

impl Libfabric {
    pub(super) fn get() -> Option<&'static Self> {
        LIBFABRIC.get()?.as_ref()
    }

    fn find() -> Option<Self> {
        // MPI may have loaded libfabric with `RTLD_LOCAL`, so it is asked for by name. If it is
        // linked into another library, this gives null, which is `RTLD_DEFAULT`.
        // SAFETY: with `RTLD_NOLOAD`, no code is loaded or run.
        let library = unsafe {
            libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
        };
        // SAFETY: each type is that of the function in libfabric's headers.
        let (fi_version, dupinfo, freeinfo, log_enabled, log) = unsafe {
            (
                function::<extern "C" fn() -> u32>(library, c"fi_version")?,
                function(library, c"fi_dupinfo")?,
                function(library, c"fi_freeinfo")?,
                function(library, c"fi_log_enabled")?,
                function(library, c"fi_log")?,
            )
        };
        let provider = Box::into_raw(Box::new(fi_provider {
            version: version(),
            // libfabric passes over a provider that reports an older API than the application's.
            fi_version: fi_version(),
            context: [0; 4],
            name: NAME.as_ptr(),
            getinfo: info::getinfo,
            fabric: domain::open_fabric,
            cleanup,
        }));
        Some(Self { dupinfo, freeinfo, log_enabled, log, provider: provider.expose_provenance() })
    }

    fn provider(&self) -> *mut fi_provider {
        std::ptr::with_exposed_provenance_mut(self.provider)
    }
}

/// Looks up a function.
///
/// # Safety
/// `library` is null or from `dlopen`, and `F` is the type of a pointer to that function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// Writes a warning to libfabric's log, which `FI_LOG_LEVEL=warn` turns on.
#[track_caller]
pub(super) fn warn(message: &str) {
    let (Some(libfabric), Ok(message)) = (Libfabric::get(), CString::new(message)) else { return };
    let (provider, line) = (libfabric.provider(), std::panic::Location::caller().line() as c_int);
    // SAFETY: the provider is registered, the strings are terminated, and the format takes one.
    unsafe {
        if (libfabric.log_enabled)(provider, FI_LOG_WARN, FI_LOG_CORE) != 0 {
            let (function, format) = (NAME.as_ptr(), c"%s\n".as_ptr());
            (libfabric.log)(
                provider,
                FI_LOG_WARN,
                FI_LOG_CORE,
                function,
                line,
                format,
                message.as_ptr(),
            );
        }
    }
}

/// Writes a warning to the log, and also to standard error, since users of MPI never see the log.
#[track_caller]
pub(crate) fn warn_user(message: &str) {
    warn(message);
    // One write, so that the lines of several ranks do not mix.
    let _ = std::io::stderr().write_all(format!("senic: {message}\n").as_bytes());
}
