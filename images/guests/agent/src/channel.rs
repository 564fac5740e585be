//! The streams that the agent opens to the host, and the one that carries the main program's.

use std::io::{self, Read};
use std::time::Duration;

use rekindle_agent::process::open_console;
use rekindle_agent::protocol::{self, Greeting, HOST_CID, PORT, Purpose};
use rekindle_agent::relay::Relay;
use socket2::{Domain, SockAddr, Socket, Type};

const RETRY: Duration = Duration::from_secs(1);
/// The kernel's default of 2 s is too short for a host that is busy.
const CONNECT_ATTEMPTS: usize = 30;

pub fn dial(secret: &str, purpose: Purpose) -> io::Result<Socket> {
    let connect = |_| {
        let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
        socket.connect(&SockAddr::vsock(HOST_CID, PORT)).map(|()| socket)
    };
    let is_late =
        |it: &io::Result<_>| it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::TimedOut);
    let answered = (0..CONNECT_ATTEMPTS).map(connect).find(|it| !is_late(it));
    let socket = answered.ok_or(io::ErrorKind::TimedOut)??;
    protocol::send(&socket, &Greeting { secret: secret.to_owned(), purpose }).map(|()| socket)
}

/// Returns once the host has all the output. A stream breaks when the VM resumes from a snapshot, and
/// `redial` then finds the new host. While there is none, the output goes to the console.
pub fn carry(
    mut relay: Relay,
    mut host: Option<Socket>,
    redial: impl Fn() -> Option<Socket>,
) -> io::Result<()> {
    loop {
        match host {
            Some(mut host) if relay.serve(&host).is_ok() => {
                // It closes the stream when it has read to the end.
                return io::copy(host.by_ref(), &mut io::sink()).map(drop);
            }
            Some(_) => {}
            None if relay.finished().is_some() => return Ok(()),
            None => relay.copy_for(RETRY, open_console()?)?,
        }
        host = redial();
    }
}
