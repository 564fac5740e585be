//! What a front end may ask for, and how it is refused.

use std::io;

use vhost::vhost_user::Error as ProtocolError;

/// QEMU asks for a queue per vCPU unless it is told otherwise.
pub(super) const MAX_QUEUES: u16 = 256;
pub(super) const MAX_QUEUE_SIZE: u16 = 1024;

/// Ends the conversation with a front end, for the reason given.
pub(super) fn refusal(cause: impl ToString) -> ProtocolError {
    ProtocolError::ReqHandlerError(io::Error::other(cause.to_string()))
}
