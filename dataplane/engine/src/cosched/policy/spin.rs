//! `spin`: processes spin, and the daemon does nothing.

pub(super) struct Spin;

impl super::Policy for Spin {
    fn name(&self) -> &'static str {
        "spin"
    }
}
