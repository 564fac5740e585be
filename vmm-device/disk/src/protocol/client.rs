//! A first exchange with the daemon, which may be restarting.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::protocol::{Connection, Control, Message, Refusal};

/// What the daemon gets, beyond its own timeout for an origin, to say that it gave up.
const GRACE: Duration = Duration::from_secs(15);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A restarting daemon has no socket for a moment. One that stays missing is a wrong path.
const MISSING_SOCKET_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends `request` on a new connection and blocks for the reply. Every request can be repeated, so
/// it tries again for as long as `timeout` if the daemon goes away.
pub fn call(
    socket: &Path,
    request: &Control,
    timeout: Duration,
) -> Result<(Control, Connection), Refusal> {
    call_with(socket, request, None, timeout)
}

/// [`call`], with a descriptor that goes along.
pub fn call_with(
    socket: &Path,
    request: &Control,
    file: Option<&File>,
    timeout: Duration,
) -> Result<(Control, Connection), Refusal> {
    let started = Instant::now();
    let attempt = || {
        let mut connection = Connection::connect(socket)?;
        if let Some(file) = file {
            connection.attach([file.try_clone()?.into()]);
        }
        connection.queue(&request.clone().into())?;
        connection.exchange(started + timeout + GRACE).map(|reply| (reply, connection))
    };
    loop {
        let error = match attempt() {
            Ok((reply, connection)) => return Ok((control(reply)?, connection)),
            Err(error) => error,
        };
        let timeout = match error.kind() {
            ErrorKind::NotFound => MISSING_SOCKET_TIMEOUT,
            ErrorKind::InvalidData | ErrorKind::PermissionDenied => Duration::ZERO,
            _ => timeout,
        };
        if started.elapsed() >= timeout {
            return Err(Refusal::failed(unreachable(socket, &error)));
        }
        std::thread::sleep(RETRY_AFTER);
    }
}

/// The reply, unless it is a refusal.
pub fn control(reply: Message) -> Result<Control, Refusal> {
    let Message::Control(control) = reply else { return Err(nonsense()) };
    match *control {
        Control::Refused(refusal) => Err(refusal),
        control => Ok(control),
    }
}

pub fn unreachable(socket: &Path, cause: &io::Error) -> String {
    format!("cannot reach the daemon at {}: {cause}", socket.display())
}

pub fn nonsense() -> Refusal {
    Refusal::failed("the daemon's answer makes no sense")
}
