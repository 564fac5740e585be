//! The REST API: one thread, which waits for nothing but `poll`.
//!
//! A client that is slow, silent or never reads costs one bounded buffer. When there are too many,
//! the one that has been quiet for longest makes room, so a new client is always served.

mod call;
mod connection;
pub mod http;
mod operations;
mod patches;
mod reply;
mod routes;
mod staging;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use connection::Connection;
use http::Request;
use rekindle_disk::os::socket::Socket;
use reply::{PendingResponse, Reply, Waker};
pub use routes::route;
use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{Context, Error};
use crate::main_loop::Handle;
use crate::sandbox::Role;
use crate::{log, threads};

const MAX_CONNECTIONS: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// Dropping it sends the answers that are ready, stops the thread and removes the socket.
pub struct Api {
    waker: Arc<Waker>,
    /// The thread waits until this is dropped.
    gate: Option<SyncSender<()>>,
    thread: Option<JoinHandle<()>>,
    /// Outlives the thread, whose sandbox would not let it remove the file.
    _socket: Arc<Socket>,
}

/// Clients can connect at once, and are served from [`Api::open`] on.
pub fn listen(path: &Path, body_limit: usize, main_loop: Handle) -> Result<Api, Error> {
    let failure = "cannot serve the API";
    let socket = Arc::new(Socket::bind(path).context(failure)?);
    let _socket = socket.clone();
    let waker = Arc::new(Waker::new().context(failure)?);
    let mut server =
        Server { socket, body_limit, main_loop, waker: waker.clone(), connections: Vec::new() };
    let (gate, opened) = mpsc::sync_channel(0);
    let thread = threads::spawn(Role::Api, move || {
        // The parser's first use asks the processor for its features, which is slow in a VM. The
        // main thread is still entering its sandbox.
        let _ = http::parse(b"GET / HTTP/1.1\r\n\r\n", 0);
        let _ = opened.recv();
        if let Err(error) = server.run().context(failure) {
            server.main_loop.stop(Err(error));
        }
    })?;
    Ok(Api { waker, gate: Some(gate), thread: Some(thread), _socket })
}

impl Api {
    pub fn open(&mut self) {
        if let Some(_gate) = self.gate.take() {
            log::to_file(format_args!("API server started."));
        }
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.waker.closing.store(true, Ordering::SeqCst);
        self.waker.wake();
        self.gate = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn reply(main_loop: &Handle, request: &Request, waker: &Arc<Waker>) -> Reply {
    let pending = PendingResponse::new(waker.clone());
    let later = pending.clone();
    let response = route(main_loop, request, move |response| later.complete(response));
    response.map_or(Reply::Later(pending), Reply::Now)
}

struct Server {
    socket: Arc<Socket>,
    body_limit: usize,
    main_loop: Handle,
    waker: Arc<Waker>,
    connections: Vec<Connection>,
}

impl Server {
    fn run(&mut self) -> io::Result<()> {
        loop {
            let mut watched: Vec<_> = self.connections.iter().map(Connection::interest).collect();
            watched.push(PollFd::new(&self.waker.eventfd, PollFlags::IN));
            watched.push(PollFd::new(self.socket.listener(), PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let events: Vec<_> = watched.iter().map(PollFd::revents).collect();

            // In this order no wake-up is lost, and a response completed before the closing is still sent.
            let _ = rustix::io::read(&self.waker.eventfd, &mut [0; 8]);
            let closing = self.waker.closing.load(Ordering::SeqCst);
            let mut ready = events.iter();
            self.connections.retain_mut(|connection| {
                let events = ready.next().copied().unwrap_or(PollFlags::empty());
                let route = |request| reply(&self.main_loop, &request, &self.waker);
                connection.advance(events, route).is_ok()
            });
            if closing {
                return Ok(());
            }
            if events.last().is_some_and(|listener| !listener.is_empty()) {
                self.accept();
            }
        }
    }

    fn accept(&mut self) {
        match self
            .socket
            .listener()
            .accept()
            .and_then(|(stream, _)| Connection::new(stream, self.body_limit))
        {
            Ok(connection) => {
                if self.connections.len() == MAX_CONNECTIONS {
                    self.evict();
                }
                self.connections.push(connection);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // The process is short of descriptors or memory, and the client is still waiting.
            Err(_) => {
                self.evict();
                std::thread::sleep(ACCEPT_RETRY);
            }
        }
    }

    fn evict(&mut self) {
        let quiet = self.connections.iter().enumerate();
        let quiet =
            quiet.filter_map(|(index, connection)| Some((connection.quiet_since()?, index)));
        if let Some((_, index)) = quiet.min() {
            self.connections.remove(index);
        }
    }
}
