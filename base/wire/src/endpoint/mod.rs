//! The formats by which endpoints talk to each other.
//!
//! An endpoint is one process's attachment to senic, over which it reaches any number of partners.
//! The daemons carry [`Record`]s between endpoints, and do not look into their payloads. The payload
//! of a data record is a [`Segment`], which only the two endpoints read.

mod atomic;
mod record;
mod segment;

pub use atomic::{Atomic, Datatype, Operation};
pub use record::{Cause, EndpointAddress, NodeId, Record, RecordKind};
pub use segment::{Envelope, RemoteMemory, Segment, SegmentFrame, Throttle};
