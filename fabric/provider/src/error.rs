//! Error numbers, and the words that `fi_cq_strerror` has for a failed operation.

use std::ffi::c_int;
use std::io;

use senic_messaging::{Cause, Error};

/// One of libfabric's error numbers. Those below 256 are the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub(crate) const AGAIN: Self = Self(libc::EAGAIN);
    pub(crate) const BUSY: Self = Self(libc::EBUSY);
    pub(crate) const INVAL: Self = Self(libc::EINVAL);
    pub(crate) const MSGSIZE: Self = Self(libc::EMSGSIZE);
    pub(crate) const NODATA: Self = Self(libc::ENODATA);
    pub(crate) const NOMEM: Self = Self(libc::ENOMEM);
    pub(crate) const NOPROTOOPT: Self = Self(libc::ENOPROTOOPT);
    pub(crate) const NOSYS: Self = Self(libc::ENOSYS);
    pub(crate) const OPNOTSUPP: Self = Self(libc::EOPNOTSUPP);
    pub(crate) const TIMEDOUT: Self = Self(libc::ETIMEDOUT);
    pub(crate) const OTHER: Self = Self(256);
    pub(crate) const TOOSMALL: Self = Self(257);
    pub(crate) const OPBADSTATE: Self = Self(258);
    pub(crate) const AVAIL: Self = Self(259);
    pub(crate) const BADFLAGS: Self = Self(260);
    pub(crate) const DOMAIN: Self = Self(262);
    pub(crate) const NOCQ: Self = Self(263);
    pub(crate) const TRUNC: Self = Self(265);
    pub(crate) const NOKEY: Self = Self(266);
    pub(crate) const NOAV: Self = Self(267);

    /// Fails with this error unless `condition` holds.
    #[inline]
    pub(crate) fn unless(self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<&io::Error> for Errno {
    fn from(error: &io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::NotConnected => libc::ENOTCONN,
            io::ErrorKind::PermissionDenied => libc::EACCES,
            io::ErrorKind::QuotaExceeded => libc::ENOMEM,
            io::ErrorKind::TimedOut => libc::ETIMEDOUT,
            _ => libc::EIO,
        }))
    }
}

/// Why an operation has an error entry in a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Truncated,
    /// A peek has found nothing.
    NoMessage,
    Cancelled,
    Refused,
    Invalid,
    Lost(Cause),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Lost(_, cause) => Self::Lost(cause),
            Error::Refused => Self::Refused,
            Error::Cancelled => Self::Cancelled,
            Error::Invalid => Self::Invalid,
        }
    }
}

/// The `prov_errno` of a lost partner is this plus its cause's code.
const FIRST_CAUSE: c_int = 256;

impl Failure {
    pub(crate) fn errno(self) -> Errno {
        Errno(match self {
            Self::Truncated => Errno::TRUNC.0,
            Self::NoMessage => libc::ENOMSG,
            Self::Cancelled => libc::ECANCELED,
            Self::Invalid => libc::EINVAL,
            Self::Refused | Self::Lost(Cause::Denied) => libc::EACCES,
            Self::Lost(Cause::Closed | Cause::Died) => libc::ECONNRESET,
            Self::Lost(Cause::NoEndpoint) => libc::ECONNREFUSED,
            Self::Lost(Cause::UnknownNode | Cause::NodeLost) => libc::EHOSTUNREACH,
            Self::Lost(Cause::TooOld) => libc::EOPNOTSUPP,
            Self::Lost(Cause::Exhausted) => libc::ENOBUFS,
            Self::Lost(Cause::Stopped) => libc::ECONNABORTED,
            Self::Lost(Cause::Misbehaved | Cause::Other) => libc::EIO,
        })
    }

    /// The number by which [`describe`] finds the failure's words.
    pub(crate) fn prov_errno(self) -> c_int {
        match self {
            Self::Truncated => 1,
            Self::NoMessage => 2,
            Self::Cancelled => 3,
            Self::Refused => 4,
            Self::Invalid => 5,
            Self::Lost(cause) => FIRST_CAUSE + cause as c_int,
        }
    }
}

/// The words for a [`Failure::prov_errno`].
pub(crate) fn describe(prov_errno: c_int) -> String {
    match (prov_errno, u8::try_from(prov_errno.saturating_sub(FIRST_CAUSE))) {
        (_, Ok(code)) => format!("the partner is out of reach: {}", Cause::from_code(code)),
        (1, _) => "the message is longer than the receive's buffer".into(),
        (2, _) => "no message that matches has arrived".into(),
        (3, _) => Error::Cancelled.to_string(),
        (4, _) => Error::Refused.to_string(),
        (5, _) => Error::Invalid.to_string(),
        _ => "not an error of the provider senic".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_described_by_its_number_alone() {
        let words = |failure: Failure| describe(failure.prov_errno());
        assert!(words(Failure::Lost(Cause::TooOld)).ends_with(&Cause::TooOld.to_string()));
        assert_eq!(words(Failure::Refused), Error::Refused.to_string());
        assert_eq!(words(Failure::Cancelled), Error::Cancelled.to_string());
        assert_eq!(describe(c_int::MIN), describe(0));
    }
}
