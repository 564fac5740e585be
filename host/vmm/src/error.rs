//! Why the monitor refuses a request or ends. Each error is one line for a person.

use std::fmt::Display;

use rekindle_disk::protocol::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Failed(String),
    /// A verified drive did not open, which may be a matter of trust.
    #[error("{0}")]
    Refused(#[from] Refusal),
    /// The one refusal that the API gives a status of its own.
    #[error("{0}")]
    TooLarge(String),
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self::Failed(message.into())
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Failed(_) | Self::TooLarge(_) => 1,
            Self::Refused(refusal) => refusal.exit_status(),
        }
    }

    /// Messages quote their input, which may hold any character.
    pub fn one_line(&self) -> String {
        self.to_string().replace(char::is_control, " ")
    }
}

pub trait Context<T> {
    /// Puts what failed before the cause.
    fn context(self, what: impl Display) -> Result<T, Error>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::new(format!("{what}: {cause}")))
    }
}

/// An absent value has no cause, so `what` is the whole message.
impl<T> Context<T> for Option<T> {
    fn context(self, what: impl Display) -> Result<T, Error> {
        self.ok_or_else(|| Error::new(what.to_string()))
    }
}

/// Returns a formatted error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::new(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
