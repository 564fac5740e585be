//! The network's thread: waits for the link and the host's sockets, and gives each its turn.

use std::io::{self, ErrorKind, PipeReader};
use std::os::fd::{AsFd, BorrowedFd};

use rekindle_devices::net::MAX_FRAME_BYTES;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::IpProtocol;
use socket2::Socket;

use super::addresses::Flow;
use super::datagrams::Datagrams;
use super::guard::Guard;
use super::link::Link;
use super::ports::{Protocol, Published};
use super::route;
use super::tcp::Connections;

/// How many frames or new connections are taken before the others get their turn.
const TURN: usize = 64;
const ADVERTISE_EVERY: Duration = Duration::from_secs(600);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Event {
    Stop,
    Wire,
    Port(usize),
    Connection(Flow),
    Datagram(Flow),
}

struct Stack {
    link: Link,
    connections: Connections,
    datagrams: Datagrams,
    published: Vec<Published>,
    guard: Guard,
    buffer: Vec<u8>,
    /// The process may be short of descriptors.
    accepts_from: Instant,
}

/// Until the monitor has gone, or the other end of `stopped` is closed.
pub fn run(
    listener: Socket,
    stopped: PipeReader,
    published: Vec<Published>,
    guard: Guard,
) -> io::Result<()> {
    let stop = (Event::Stop, stopped.as_fd(), PollFlags::IN);
    if let [Event::Stop, ..] =
        wait(&[stop, (Event::Wire, listener.as_fd(), PollFlags::IN)], None)?[..]
    {
        return Ok(());
    }
    let (wire, _) = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
    drop(listener);
    let began = std::time::Instant::now();
    let clock = || Instant::from_micros(began.elapsed().as_micros() as i64);
    let mut link = Link::new(wire, guard.is_open);
    let seed = getrandom::u64().map_err(|why| io::Error::other(why.to_string()))?;
    let mut stack = Stack {
        connections: Connections::new(&mut link, seed, clock()),
        link,
        datagrams: Datagrams::default(),
        published,
        guard,
        buffer: vec![0; MAX_FRAME_BYTES],
        accepts_from: Instant::ZERO,
    };
    let mut next_advertisement = Instant::ZERO;
    loop {
        let now = clock();
        if now >= next_advertisement {
            stack.link.advertise();
            next_advertisement = now + ADVERTISE_EVERY;
        }
        let timer = stack.connections.advance(&mut stack.link, now);
        let longest = if now < stack.accepts_from { ACCEPT_RETRY } else { ADVERTISE_EVERY };
        let watched = Vec::from_iter([stop].into_iter().chain(stack.watched(now)));
        let events = wait(&watched, Some(timer.unwrap_or(longest).min(longest)))?;
        let now = clock();
        if !events.into_iter().all(|event| stack.handle(event, now)) {
            // The guest's last words may still be on their way.
            stack.read_wire(now);
            stack.connections.advance(&mut stack.link, now);
            return Ok(());
        }
    }
}

fn wait(
    watched: &[(Event, BorrowedFd, PollFlags)],
    limit: Option<Duration>,
) -> io::Result<Vec<Event>> {
    let mut fds = Vec::from_iter(watched.iter().map(|(_, fd, flags)| PollFd::new(fd, *flags)));
    let limit = limit.and_then(|it| Timespec::try_from(std::time::Duration::from(it)).ok());
    rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref()))?;
    let ready = watched.iter().zip(&fds).filter(|(_, fd)| !fd.revents().is_empty());
    Ok(ready.map(|((event, ..), _)| *event).collect())
}

impl Stack {
    fn watched(&self, now: Instant) -> impl Iterator<Item = (Event, BorrowedFd<'_>, PollFlags)> {
        let is_blocked = self.link.is_blocked();
        let wire = if is_blocked { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let may_accept = !self.connections.is_full() && now >= self.accepts_from;
        let ports = self.published.iter().enumerate().filter(move |(_, port)| {
            if port.mapping.protocol == Protocol::Tcp { may_accept } else { !is_blocked }
        });
        let ports = ports.map(|(index, it)| (Event::Port(index), it.socket.as_fd(), PollFlags::IN));
        let connections = self.connections.watched();
        let datagrams = self.datagrams.watched().filter(move |_| !is_blocked);
        [(Event::Wire, self.link.wire.as_fd(), wire)]
            .into_iter()
            .chain(ports)
            .chain(connections.map(|(flow, fd, flags)| (Event::Connection(flow), fd, flags)))
            .chain(datagrams.map(|(flow, fd)| (Event::Datagram(flow), fd, PollFlags::IN)))
    }

    /// False at the end.
    fn handle(&mut self, event: Event, now: Instant) -> bool {
        let Self { link, buffer, datagrams, .. } = self;
        match event {
            Event::Stop => return false,
            Event::Wire => return self.read_wire(now),
            Event::Port(index) => match &self.published[index] {
                port if port.mapping.protocol == Protocol::Udp => {
                    datagrams.on_published(port, buffer, link, now)
                }
                _ => self.accept(index, now),
            },
            Event::Connection(flow) => self.connections.on_ready(flow, link, now),
            Event::Datagram(flow) => datagrams.on_reply(flow, buffer, link, now),
        }
        true
    }

    fn accept(&mut self, index: usize, now: Instant) {
        let port = &self.published[index];
        for _ in 0..TURN {
            if self.connections.is_full() {
                return;
            }
            match port.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((host, _)) => self.connections.admit(host, port.mapping.guest),
                Err(why) if why.kind() == ErrorKind::WouldBlock => return,
                Err(_) => return self.accepts_from = now + ACCEPT_RETRY,
            }
        }
    }

    fn read_wire(&mut self, now: Instant) -> bool {
        self.link.flush();
        for _ in 0..TURN {
            let length = match self.link.read(&mut self.buffer) {
                Ok(length @ 1..) => length,
                Err(why) if why.kind() == ErrorKind::WouldBlock => break,
                Ok(0) | Err(_) => return false,
            };
            let Some(packet) = self.link.take(&self.buffer[..length]) else { continue };
            let destination = |wanted| self.guard.destination(wanted, route::is_elsewhere);
            match packet.protocol {
                IpProtocol::Tcp => self.connections.take(&packet, destination, &mut self.link, now),
                _ => _ = self.datagrams.take(&packet, destination, now),
            }
        }
        true
    }
}
