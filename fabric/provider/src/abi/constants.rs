//! libfabric's flags and enumerations.

use std::ffi::c_int;

// Capabilities, and the flags of operations and completions.
pub(crate) const FI_MSG: u64 = 1 << 1;
pub(crate) const FI_RMA: u64 = 1 << 2;
pub(crate) const FI_TAGGED: u64 = 1 << 3;
pub(crate) const FI_ATOMIC: u64 = 1 << 4;
pub(crate) const FI_READ: u64 = 1 << 8;
pub(crate) const FI_WRITE: u64 = 1 << 9;
pub(crate) const FI_RECV: u64 = 1 << 10;
pub(crate) const FI_SEND: u64 = 1 << 11;
pub(crate) const FI_REMOTE_READ: u64 = 1 << 12;
pub(crate) const FI_REMOTE_WRITE: u64 = 1 << 13;
pub(crate) const FI_MULTI_RECV: u64 = 1 << 16;
pub(crate) const FI_REMOTE_CQ_DATA: u64 = 1 << 17;
pub(crate) const FI_MORE: u64 = 1 << 18;
pub(crate) const FI_PEEK: u64 = 1 << 19;
pub(crate) const FI_TRIGGER: u64 = 1 << 20;
pub(crate) const FI_FENCE: u64 = 1 << 21;
pub(crate) const FI_COMPLETION: u64 = 1 << 24;
pub(crate) const FI_INJECT: u64 = 1 << 25;
pub(crate) const FI_INJECT_COMPLETE: u64 = 1 << 26;
pub(crate) const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
pub(crate) const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub(crate) const FI_COMMIT_COMPLETE: u64 = 1 << 30;
pub(crate) const FI_MATCH_COMPLETE: u64 = 1 << 31;
pub(crate) const FI_LOCAL_COMM: u64 = 1 << 51;
pub(crate) const FI_REMOTE_COMM: u64 = 1 << 52;
pub(crate) const FI_SOURCE: u64 = 1 << 57;
pub(crate) const FI_DIRECTED_RECV: u64 = 1 << 59;

// Flags whose meaning depends on the call.
pub(crate) const FI_AFFINITY: u64 = 1 << 29;
pub(crate) const FI_DISCARD: u64 = 1 << 58;
pub(crate) const FI_CLAIM: u64 = 1 << 59;
pub(crate) const FI_SELECTIVE_COMPLETION: u64 = 1 << 59;
pub(crate) const FI_SYNC_ERR: u64 = 1 << 58;
pub(crate) const FI_SYMMETRIC: u64 = 1 << 59;
pub(crate) const FI_FETCH_ATOMIC: u64 = 1 << 58;
pub(crate) const FI_COMPARE_ATOMIC: u64 = 1 << 59;

/// Every order between reads, writes and sends, from `FI_ORDER_RAR` to `FI_ORDER_SAS`.
pub(crate) const FI_ORDER_STRICT: u64 = 0x1ff;
/// Every order from `FI_ORDER_RMA_RAR` to `FI_ORDER_ATOMIC_WAW`.
pub(crate) const FI_ORDER_RMA_AND_ATOMIC: u64 = 0xff << 32;

/// `FI_ADDR_UNSPEC` as a receive's source, and `FI_ADDR_NOTAVAIL` as a result.
pub(crate) const FI_ADDR_UNSPEC: u64 = u64::MAX;
pub(crate) const FI_PROV_SPECIFIC: u32 = 1 << 31;

// Memory registration modes.
pub(crate) const FI_MR_BASIC: c_int = 1 << 0;
pub(crate) const FI_MR_SCALABLE: c_int = 1 << 1;
pub(crate) const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub(crate) const FI_MR_PROV_KEY: c_int = 1 << 6;

// Attributes. Zero leaves each to the provider.
pub(crate) const FI_EP_RDM: c_int = 3;
pub(crate) const FI_THREAD_SAFE: c_int = 1;
pub(crate) const FI_PROGRESS_AUTO: c_int = 1;
pub(crate) const FI_PROGRESS_MANUAL: c_int = 2;
pub(crate) const FI_RM_ENABLED: c_int = 2;
pub(crate) const FI_AV_MAP: c_int = 1;
pub(crate) const FI_AV_TABLE: c_int = 2;
pub(crate) const FI_CQ_FORMAT_CONTEXT: c_int = 1;
pub(crate) const FI_CQ_FORMAT_MSG: c_int = 2;
pub(crate) const FI_CQ_FORMAT_DATA: c_int = 3;
pub(crate) const FI_CQ_FORMAT_TAGGED: c_int = 4;

/// A counter counts operations, not bytes.
pub(crate) const FI_CNTR_EVENTS_COMP: c_int = 0;

// Wait objects.
pub(crate) const FI_WAIT_NONE: c_int = 0;
pub(crate) const FI_WAIT_UNSPEC: c_int = 1;
pub(crate) const FI_WAIT_FD: c_int = 3;
pub(crate) const FI_WAIT_YIELD: c_int = 5;

// Classes of objects.
pub(crate) const FI_CLASS_FABRIC: usize = 1;
pub(crate) const FI_CLASS_DOMAIN: usize = 2;
pub(crate) const FI_CLASS_EP: usize = 3;
pub(crate) const FI_CLASS_AV: usize = 11;
pub(crate) const FI_CLASS_MR: usize = 12;
pub(crate) const FI_CLASS_EQ: usize = 13;
pub(crate) const FI_CLASS_CQ: usize = 14;
pub(crate) const FI_CLASS_CNTR: usize = 15;

// Commands of `fi_control`.
pub(crate) const FI_GETOPSFLAG: c_int = 2;
pub(crate) const FI_SETOPSFLAG: c_int = 3;
pub(crate) const FI_ENABLE: c_int = 6;

// The level and name of an endpoint's option.
pub(crate) const FI_OPT_ENDPOINT: c_int = 0;
pub(crate) const FI_OPT_MIN_MULTI_RECV: c_int = 0;

// The level and subsystem of a line in the log.
pub(crate) const FI_LOG_WARN: c_int = 0;
pub(crate) const FI_LOG_CORE: c_int = 0;
