//! One client of the API. It has one request under way at a time, and is not read from until it
//! has taken the last response, which bounds both its buffers.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::http::{self, Parsed, Request, Response};
use super::reply::{PendingResponse, Reply};

pub struct Connection {
    stream: UnixStream,
    body_limit: usize,
    input: Vec<u8>,
    output: Vec<u8>,
    awaited: Option<PendingResponse>,
    /// For the current request.
    has_sent_continue: bool,
    /// The current response is the last.
    closing: bool,
    last_event: Instant,
}

impl Connection {
    pub fn new(stream: UnixStream, body_limit: usize) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            body_limit,
            input: Vec::new(),
            output: Vec::new(),
            awaited: None,
            has_sent_continue: false,
            closing: false,
            last_event: Instant::now(),
        })
    }

    pub fn interest(&self) -> PollFd<'_> {
        let events = match (&self.awaited, self.output.is_empty()) {
            (Some(_), _) => PollFlags::empty(),
            (None, false) => PollFlags::OUT,
            (None, true) => PollFlags::IN,
        };
        PollFd::new(&self.stream, events)
    }

    /// `None` while it is the monitor that keeps the client waiting.
    pub fn quiet_since(&self) -> Option<Instant> {
        self.awaited.is_none().then_some(self.last_event)
    }

    /// Does what can be done without waiting. It reads once at most, so that clients take turns.
    /// After an error, the connection is finished.
    pub fn advance(
        &mut self,
        events: PollFlags,
        route: impl Fn(Request) -> Reply,
    ) -> io::Result<()> {
        if let Some(pending) = &self.awaited {
            match pending.take() {
                Some(response) => self.respond(&response),
                None if events.is_empty() => return Ok(()),
                None => return Err(ErrorKind::ConnectionAborted.into()),
            }
        } else if events.is_empty() {
            return Ok(());
        }
        self.last_event = Instant::now();
        match self
            .exchange(events.contains(PollFlags::IN) || events.contains(PollFlags::HUP), route)
        {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn exchange(&mut self, mut may_read: bool, route: impl Fn(Request) -> Reply) -> io::Result<()> {
        while self.awaited.is_none() {
            while !self.output.is_empty() {
                let sent = self.stream.write(&self.output)?;
                self.output.drain(..sent);
            }
            if self.closing {
                return Err(ErrorKind::ConnectionAborted.into());
            }
            match http::parse(&self.input, self.body_limit) {
                Ok(Parsed::Whole { request, length, is_last }) => {
                    self.input.drain(..length);
                    self.has_sent_continue = false;
                    self.closing = is_last;
                    match route(request) {
                        Reply::Now(response) => self.respond(&response),
                        Reply::Later(pending) => self.awaited = Some(pending),
                    }
                }
                Ok(Parsed::Partial { expects_continue: true }) if !self.has_sent_continue => {
                    self.has_sent_continue = true;
                    self.output = http::CONTINUE.to_vec();
                }
                Ok(Parsed::Partial { .. }) if may_read => {
                    may_read = false;
                    self.read()?;
                }
                Ok(Parsed::Partial { .. }) => break,
                // There is no telling where the next request starts.
                Err(error) => {
                    self.closing = true;
                    self.respond(&error.into());
                }
            }
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        let mut chunk = [0; 4096];
        match self.stream.read(&mut chunk)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            count => self.input.write_all(&chunk[..count]),
        }
    }

    fn respond(&mut self, response: &Response) {
        self.awaited = None;
        self.output = response.to_bytes(self.closing);
    }
}
