//! Takes the streams that a guest's agent opens: one for the main program, and one for each share.
//! However many a guest opens, it gets no more threads than that.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rekindle_agent::protocol::{self, Greeting, PORT, Purpose};
use rekindle_disk::os::socket::Socket;

use crate::agent::{Agent, Process};
use crate::output::Sink;
use crate::share::Share;

const GREETING_TIMEOUT: Duration = Duration::from_secs(60);

/// The main program once it has started, or `None` once it is clear that it never will.
pub type Started = Arc<OnceLock<Option<Arc<Process>>>>;

/// Drop it after the monitor has ended. That waits until all output has been passed on.
pub struct Channel {
    socket: Socket,
    output_thread: Option<JoinHandle<()>>,
    pub started: Started,
}

impl Channel {
    /// A guest that `is_resumed` has its clock set before it counts as started.
    pub fn listen(
        agent: &Agent,
        shares: Vec<Share>,
        sink: Arc<Sink>,
        is_resumed: bool,
    ) -> io::Result<Self> {
        let mut path = agent.vsock().into_os_string();
        path.push(format!("_{PORT}"));
        let socket = Socket::bind(path.as_ref()).map_err(io::Error::other)?;
        let listener = socket.listener().try_clone()?;
        listener.set_nonblocking(false)?;
        let (programs, streams) = mpsc::sync_channel(1);
        let mut channel = Self { socket, output_thread: None, started: Started::default() };

        let secret = agent.address.secret.clone();
        let named = |name: &str| thread::Builder::new().name(name.into());
        named("channel").spawn(move || accept(&listener, &secret, shares, &programs))?;
        let agent = agent.clone();
        let started = channel.started.clone();
        let carry = move || carry_output(streams, &agent, &started, &sink, is_resumed);
        channel.output_thread = Some(named("output").spawn(carry)?);
        Ok(channel)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        stop_accepting(self.socket.listener());
        self.output_thread.take().map(JoinHandle::join);
    }
}

/// Makes `accept` fail, also in a thread that waits in it.
pub fn stop_accepting(listener: &UnixListener) {
    let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
}

/// Until [`stop_accepting`].
pub fn connections(listener: &UnixListener) -> impl Iterator<Item = UnixStream> {
    let accepted = listener.incoming().take_while(|it| {
        it.as_ref().err().is_none_or(|why| why.kind() != io::ErrorKind::InvalidInput)
    });
    // The process may be short of descriptors.
    accepted.filter_map(|it| it.inspect_err(|_| thread::sleep(Duration::from_millis(100))).ok())
}

fn accept(
    listener: &UnixListener,
    secret: &str,
    shares: Vec<Share>,
    programs: &SyncSender<UnixStream>,
) {
    let mut shares = Vec::from_iter(shares.into_iter().map(Some));
    for stream in connections(listener) {
        match purpose(&stream, secret) {
            Some(Purpose::Program) => drop(programs.try_send(stream)),
            Some(Purpose::Share { number, uid, gid }) => {
                if let Some(share) = shares.get_mut(number).and_then(Option::take) {
                    let serve = move || share.serve(&stream, uid, gid);
                    drop(thread::Builder::new().name("share".into()).spawn(serve));
                }
            }
            None => {}
        }
    }
}

/// Any process of the guest can connect, and only the agent knows the secret.
fn purpose(stream: &UnixStream, secret: &str) -> Option<Purpose> {
    stream.set_read_timeout(Some(GREETING_TIMEOUT)).ok()?;
    let greeting: Greeting = protocol::receive(stream).ok()?;
    stream.set_read_timeout(None).ok()?;
    protocol::is_same_secret(&greeting.secret, secret).then_some(greeting.purpose)
}

fn carry_output(
    streams: Receiver<UnixStream>,
    agent: &Agent,
    started: &Started,
    sink: &Sink,
    is_resumed: bool,
) {
    let mut has_reader = true;
    for stream in streams {
        let Ok(end) = stream.try_clone() else { continue };
        if let Ok(program) = Process::adopt(BufReader::new(stream), agent.clone()).map(Arc::new) {
            if is_resumed && started.get().is_none() {
                // The first call also fetches the pages that it needs, which makes it late.
                let _ = agent.set_clock().and_then(|()| agent.set_clock());
            }
            let _ = started.set(Some(program.clone()));
            // How it has ended is in the mailbox.
            let _ = program.wait(|stream, data| {
                if sink.write(stream, data).is_err() && std::mem::take(&mut has_reader) {
                    let agent = agent.clone();
                    drop(thread::Builder::new().spawn(move || agent.signal(None, libc::SIGPIPE)));
                }
            });
        }
        let _ = end.shutdown(Shutdown::Both);
    }
    let _ = started.set(None);
}
