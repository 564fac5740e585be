//! How a command fails. `main` alone turns that into a message and an exit status.

use std::process::ExitCode;

use rekindle_disk::protocol::Refusal;

pub type CommandResult = Result<ExitCode, Error>;

pub enum Error {
    /// The flags do not fit together.
    Usage(String),
    Refused(Refusal),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}
