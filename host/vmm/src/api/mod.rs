//! The REST API: one thread, which waits for nothing but `poll`.
//!
//! A client that is slow, silent or never reads costs one bounded buffer. When there are too many,
//! the one that has been quiet for longest makes room, so a new client is always served.

mod connection;
pub mod http;
mod operations;
mod patches;
mod routes;
mod snapshot;
mod staging;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use connection::Connection;
use http::{Request, Response};
use rekindle_disk::os::socket::Socket;
pub use routes::route;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fd::OwnedFd;

use crate::error::{Context, Error};
use crate::monitor::Monitor;
use crate::threads::{self, Role, lock};

const MAX_CONNECTIONS: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// Dropping it sends the answers that are ready, stops the thread and removes the socket.
pub struct Api {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
    /// Outlives the thread, whose sandbox would not let it remove the file.
    _socket: Arc<Socket>,
}

pub fn serve(path: &Path, body_limit: usize, monitor: Arc<Monitor>) -> Result<Api, Error> {
    let failure = "cannot serve the API";
    let socket = Arc::new(Socket::bind(path).context(failure)?);
    let _socket = socket.clone();
    let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context(failure)?;
    let mailbox = Arc::new(Mailbox { bell, closing: AtomicBool::new(false) });
    let mut server =
        Server { socket, body_limit, monitor, mailbox: mailbox.clone(), connections: Vec::new() };
    let thread = threads::spawn(Role::Api, move || {
        if let Err(error) = server.run().context(failure) {
            server.monitor.stop(Err(error));
        }
    })?;
    Ok(Api { mailbox, thread: Some(thread), _socket })
}

impl Drop for Api {
    fn drop(&mut self) {
        self.mailbox.closing.store(true, Ordering::SeqCst);
        self.mailbox.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// How other threads wake the API's.
struct Mailbox {
    bell: OwnedFd,
    closing: AtomicBool,
}

impl Mailbox {
    fn ring(&self) {
        // It fails only when the counter is full, and then the bell is ringing.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// A response that another thread will supply.
#[derive(Clone)]
struct Promise {
    response: Arc<Mutex<Option<Response>>>,
    mailbox: Arc<Mailbox>,
}

impl Promise {
    fn keep(&self, response: Response) {
        *lock(&self.response) = Some(response);
        self.mailbox.ring();
    }

    fn take(&self) -> Option<Response> {
        lock(&self.response).take()
    }
}

enum Reply {
    Now(Response),
    Later(Promise),
}

fn reply(monitor: &Monitor, request: &Request, mailbox: &Arc<Mailbox>) -> Reply {
    let promise = Promise { response: Arc::default(), mailbox: mailbox.clone() };
    let later = promise.clone();
    let response = route(monitor, request, move |response| later.keep(response));
    response.map_or(Reply::Later(promise), Reply::Now)
}

struct Server {
    socket: Arc<Socket>,
    body_limit: usize,
    monitor: Arc<Monitor>,
    mailbox: Arc<Mailbox>,
    connections: Vec<Connection>,
}

impl Server {
    fn run(&mut self) -> io::Result<()> {
        loop {
            let mut watched: Vec<_> = self.connections.iter().map(Connection::interest).collect();
            watched.push(PollFd::new(&self.mailbox.bell, PollFlags::IN));
            watched.push(PollFd::new(self.socket.listener(), PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let events: Vec<_> = watched.iter().map(PollFd::revents).collect();

            // In this order no ring is lost, and a promise kept before the closing is still sent.
            let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
            let closing = self.mailbox.closing.load(Ordering::SeqCst);
            let mut ready = events.iter();
            self.connections.retain_mut(|connection| {
                let events = ready.next().copied().unwrap_or(PollFlags::empty());
                let route = |request| reply(&self.monitor, &request, &self.mailbox);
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
