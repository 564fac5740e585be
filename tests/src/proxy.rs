//! A proxy on loopback, in front of `rekindle serve`, that counts traffic, and on demand
//! is slow or misbehaves.
//!
//! It passes on the very bytes that it gets, so its counts are those of a direct connection: all
//! that TCP carries, in both directions.

mod link;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

pub use self::link::Link;
use self::link::{Schedule, sleep_until};
use crate::Frame;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Inverts this frame's bytes in any reply that holds them.
    Lie(Frame),
    /// Holds back every reply, until the fault is changed.
    Stall,
    /// Holds back only the replies that touch this frame.
    StallAt(Frame),
    /// Closes the connection halfway through each body.
    Cut,
    /// Answers every request with this status.
    Status(u16),
    /// Drops all connections, and refuses new ones.
    Away,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub connections: u64,
    pub requests: u64,
    /// Bytes from the client.
    pub up: u64,
    /// Bytes to the client.
    pub down: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.up + self.down
    }
}

#[derive(Default)]
struct State {
    fault: Fault,
    link: Option<Link>,
    traffic: Traffic,
    recording: Option<Vec<u8>>,
    stalled: usize,
    clients: HashMap<SocketAddr, TcpStream>,
    ended: bool,
}

struct Shared {
    listener: TcpListener,
    upstream: SocketAddr,
    state: Mutex<State>,
    changed: Condvar,
    schedule: Schedule,
}

pub struct Proxy {
    /// The origin to give to a client.
    pub url: String,
    shared: Arc<Shared>,
}

impl Proxy {
    /// `upstream` is a URL such as `http://127.0.0.1:8080`.
    pub fn start(upstream: &str) -> Self {
        let upstream: SocketAddr = upstream.trim_start_matches("http://").parse().unwrap();
        assert!(upstream.ip().is_loopback());
        // A socket keeps its port while it is not listening only if it asked for that port by number.
        let bind = |_| TcpListener::bind(free_address()).ok();
        let listener = (0..100).find_map(bind).expect("no free port");
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (state, changed, schedule) = Default::default();
        let shared = Arc::new(Shared { listener, upstream, state, changed, schedule });
        thread::spawn({
            let shared = shared.clone();
            move || shared.accept()
        });
        Self { url, shared }
    }

    pub fn set(&self, fault: Fault) {
        let mut state = self.shared.state();
        if fault == Fault::Away {
            let _ = rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Read);
            state.clients.drain().for_each(|(_, client)| drop(client.shutdown(Shutdown::Both)));
        } else {
            rustix::net::listen(&self.shared.listener, 1024).unwrap();
        }
        state.fault = fault;
        self.shared.changed.notify_all();
    }

    /// Holds the replies that begin from now on to `link`'s rate and delay.
    pub fn shape(&self, link: Option<Link>) {
        self.shared.state().link = link;
    }

    /// Since the start, or the last [`Proxy::take_traffic`].
    pub fn traffic(&self) -> Traffic {
        self.shared.state().traffic
    }

    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.shared.state().traffic)
    }

    /// From now on it keeps all that the client is sent.
    pub fn record(&self) {
        self.shared.state().recording = Some(Vec::new());
    }

    pub fn take_recording(&self) -> Vec<u8> {
        self.shared.state().recording.take().unwrap_or_default()
    }

    /// How many replies are being held back.
    pub fn stalled(&self) -> usize {
        self.shared.state().stalled
    }

    pub fn open_connections(&self) -> usize {
        self.shared.state().clients.len()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.state().ended = true;
        self.set(Fault::Away);
    }
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn accept(self: Arc<Self>) {
        loop {
            let accepted = self.listener.accept();
            let mut state = self.state();
            match accepted {
                _ if state.ended => return,
                _ if state.fault == Fault::Away => drop(self.changed.wait(state)),
                Err(_) => {}
                Ok((client, address)) => {
                    state.traffic.connections += 1;
                    state.clients.insert(address, client.try_clone().unwrap());
                    let shared = self.clone();
                    thread::spawn(move || {
                        // However either side ends the conversation, the other sees it closed.
                        let _ = shared.converse(&client);
                        shared.state().clients.remove(&address);
                    });
                }
            }
        }
    }

    fn converse(&self, client: &TcpStream) -> io::Result<()> {
        let handshake = self.state().link.map(|link| link.round_trip);
        thread::sleep(handshake.unwrap_or_default());
        let server = TcpStream::connect(self.upstream)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut requests, mut replies) = (BufReader::new(client), BufReader::new(&server));
        loop {
            let request = read_head(&mut requests)?;
            let mut state = self.state();
            state.traffic.requests += 1;
            state.traffic.up += request.len() as u64;
            drop(state);
            (&server).write_all(request.as_bytes())?;
            self.relay(&request, &mut replies, client)?;
        }
    }

    fn relay(
        &self,
        request: &str,
        replies: &mut impl BufRead,
        client: &TcpStream,
    ) -> io::Result<()> {
        let link = self.state().link;
        let head = read_head(replies)?;
        // The server's own time counts on top of the link's.
        let mut ready = Instant::now() + link.map(|link| link.round_trip).unwrap_or_default();
        sleep_until(ready);
        let length = number_after(&head, "content-length: ").filter(|_| request.starts_with("GET"));
        let start = number_after(&head, "content-range: bytes ").unwrap_or(0);
        let mut body = start..start + length.unwrap_or(0);
        let touches = |frame: &Frame| {
            request.contains(&frame.pack) && frame.range.start < body.end && start < frame.range.end
        };

        let mut state = self.state();
        state.stalled += 1;
        let holds = |state: &mut State| match &state.fault {
            Fault::StallAt(frame) => touches(frame),
            fault => *fault == Fault::Stall,
        };
        let mut state = self.changed.wait_while(state, holds).unwrap();
        state.stalled -= 1;
        let fault = state.fault.clone();
        drop(state);

        let mut wrong = 0..0;
        match &fault {
            Fault::Away => return Err(ErrorKind::ConnectionAborted.into()),
            Fault::Status(status) => {
                io::copy(&mut replies.take(body.end - start), &mut io::sink())?;
                let head = format!("HTTP/1.1 {status} Fault\r\ncontent-length: 0\r\n\r\n");
                return self.send(client, head.as_bytes());
            }
            Fault::Lie(frame) if touches(frame) => wrong = frame.range.clone(),
            Fault::Cut => body.end = start.midpoint(body.end),
            _ => {}
        }
        self.send(client, head.as_bytes())?;
        let (piece_size, mut unpaid) = (link.map_or(256 << 10, Link::piece_size), head.len());
        let mut piece = Vec::new();
        while !body.is_empty() {
            piece.resize((body.end - body.start).min(piece_size) as usize, 0);
            replies.read_exact(&mut piece)?;
            if let Some(link) = link {
                let bytes = std::mem::take(&mut unpaid) + piece.len();
                ready = self.schedule.carry(link, ready, bytes as u64);
            }
            let within = |at: u64| at.saturating_sub(body.start).min(piece.len() as u64) as usize;
            let wrong = within(wrong.start)..within(wrong.end);
            piece[wrong].iter_mut().for_each(|byte| *byte = !*byte);
            self.send(client, &piece)?;
            body.start += piece.len() as u64;
        }
        if fault == Fault::Cut { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    /// Counts first, so that a client that has its reply never sees a count without it.
    fn send(&self, mut client: &TcpStream, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        state.traffic.down += bytes.len() as u64;
        state.recording.iter_mut().for_each(|recording| recording.extend(bytes));
        drop(state);
        client.write_all(bytes)
    }
}

fn read_head(stream: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

fn number_after(head: &str, label: &str) -> Option<u64> {
    let (_, rest) = head.split_once(label)?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
