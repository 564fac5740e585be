//! Moves a process's input and output between its pipes and the host.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use socket2::Socket;

use crate::protocol::{self, Ended, Kind, Reply};

/// What a process has left behind may keep its pipes open. Their end is awaited for this long, and
/// for as many bytes as two pipes can hold.
const LINGER: Duration = Duration::from_millis(500);
const LINGER_BYTES: usize = 2 << 20;
const PROBE_EVERY: Duration = Duration::from_secs(1);
const PIPE_BYTES: usize = 64 << 10;
/// Ctrl-D.
const END_OF_FILE: u8 = 4;

/// The agent's ends of a process's standard streams.
#[derive(Default)]
pub struct Pipes {
    /// It does not block.
    pub input: Option<File>,
    pub outputs: Vec<(Kind, File)>,
    pub is_terminal: bool,
}

impl Pipes {
    pub fn terminal(&self) -> Option<&File> {
        self.input.as_ref().filter(|_| self.is_terminal)
    }
}

pub struct Relay {
    pub pid: Pid,
    pipes: Pipes,
    /// At most one frame. The next is not read before this is gone.
    unwritten: VecDeque<u8>,
    exit: PipeReader,
    status: Option<u8>,
    linger: Duration,
    linger_bytes: usize,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Event {
    Host,
    Input,
    Output(usize),
    Exit,
}

impl Relay {
    pub fn new(pid: Pid, pipes: Pipes, exit: PipeReader) -> Self {
        Self {
            pid,
            pipes,
            unwritten: VecDeque::new(),
            exit,
            status: None,
            linger: LINGER,
            linger_bytes: LINGER_BYTES,
            buffer: vec![0; PIPE_BYTES],
        }
    }

    /// The status, once the process has ended and its output has been passed on.
    pub fn finished(&self) -> Option<u8> {
        let is_over = self.linger.is_zero() || self.linger_bytes == 0;
        self.status.filter(|_| is_over || self.pipes.outputs.is_empty())
    }

    /// Until it has finished. After an error it can go on with another stream.
    pub fn serve(&mut self, host: &Socket) -> io::Result<()> {
        protocol::send(host, &Reply::Started { process: Some(self.pid.as_raw_pid()) })?;
        loop {
            if let Some(status) = self.finished() {
                return protocol::send(host, &Reply::Ended(Ended { status, error: None }));
            }
            let probe = (!self.unwritten.is_empty()).then_some(PROBE_EVERY);
            let limit = self.status.map(|_| self.linger).or(probe);
            let began = Instant::now();
            self.step(Some(host), limit, |kind, data| protocol::write_frame(host, kind, data))?;
            // The stream's end lies behind input that is not read, so only a write finds it.
            if probe.is_some_and(|probe| began.elapsed() >= probe) {
                protocol::write_frame(host, Kind::Output, &[])?;
            }
        }
    }

    /// Passes both outputs to `to`, until it has finished or for `period`.
    pub fn copy_for(&mut self, period: Duration, mut to: impl Write) -> io::Result<()> {
        let began = Instant::now();
        while let (None, Some(left)) = (self.finished(), period.checked_sub(began.elapsed())) {
            self.step(None, Some(left), |_, data| to.write_all(data))?;
        }
        Ok(())
    }

    /// Reads the output to its end, so that a process which stays behind gets no SIGPIPE.
    pub fn discard(mut self) -> io::Result<()> {
        self.pipes.input = None;
        while !self.pipes.outputs.is_empty() {
            self.step(None, None, |_, _| Ok(()))?;
        }
        Ok(())
    }

    fn wait(&mut self, host: Option<&Socket>, limit: Option<Duration>) -> io::Result<Vec<Event>> {
        let is_blocked = !self.unwritten.is_empty();
        let mut watched: Vec<(Event, BorrowedFd, PollFlags)> = Vec::new();
        let from_host = if is_blocked { PollFlags::RDHUP } else { PollFlags::IN };
        watched.extend(host.map(|host| (Event::Host, host.as_fd(), from_host)));
        let input = self.pipes.input.as_ref().filter(|_| is_blocked);
        watched.extend(input.map(|input| (Event::Input, input.as_fd(), PollFlags::OUT)));
        for (index, (_, output)) in self.pipes.outputs.iter().enumerate() {
            watched.push((Event::Output(index), output.as_fd(), PollFlags::IN));
        }
        if self.status.is_none() {
            watched.push((Event::Exit, self.exit.as_fd(), PollFlags::IN));
        }
        let mut fds = Vec::from_iter(watched.iter().map(|(_, fd, flags)| PollFd::new(fd, *flags)));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let began = Instant::now();
        rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref()))?;
        let ready = watched.iter().zip(&fds).filter(|(_, fd)| !fd.revents().is_empty());
        let ready = Vec::from_iter(ready.map(|((event, ..), _)| *event));
        if self.status.is_some() {
            // Only a wait in vain ends it, so what is in the pipes is never cut off.
            let least = if ready.is_empty() { Duration::ZERO } else { Duration::from_nanos(1) };
            self.linger = self.linger.saturating_sub(began.elapsed()).max(least);
        }
        Ok(ready)
    }

    fn step(
        &mut self,
        host: Option<&Socket>,
        limit: Option<Duration>,
        mut emit: impl FnMut(Kind, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut closed = Vec::new();
        for event in self.wait(host, limit)? {
            match event {
                Event::Host if self.unwritten.is_empty() => {
                    host.map_or(Ok(()), |host| self.take_input(host))?
                }
                Event::Host => return Err(ErrorKind::ConnectionReset.into()),
                Event::Input => self.write_input(),
                Event::Output(index) => {
                    let (kind, output) = &mut self.pipes.outputs[index];
                    match output.read(&mut self.buffer) {
                        Ok(count @ 1..) => {
                            if self.status.is_some() {
                                self.linger_bytes = self.linger_bytes.saturating_sub(count);
                            }
                            emit(*kind, &self.buffer[..count])?;
                        }
                        Err(why) if why.kind() == ErrorKind::WouldBlock => {}
                        // A terminal ends with an error.
                        Ok(0) | Err(_) => closed.push(*kind),
                    }
                }
                Event::Exit => {
                    let mut status = [0];
                    self.exit.read_exact(&mut status)?;
                    self.status = Some(status[0]);
                }
            }
        }
        self.pipes.outputs.retain(|(kind, _)| !closed.contains(kind));
        if self.pipes.is_terminal && self.pipes.outputs.is_empty() {
            self.close_input();
        }
        Ok(())
    }

    fn take_input(&mut self, host: &Socket) -> io::Result<()> {
        let mut data = Vec::new();
        protocol::read_frame(host, &mut data)?;
        match (data.is_empty(), self.pipes.is_terminal) {
            (true, true) => self.unwritten.push_back(END_OF_FILE),
            (true, false) => self.close_input(),
            (false, _) => self.unwritten = data.into(),
        }
        self.write_input();
        Ok(())
    }

    fn write_input(&mut self) {
        match self.pipes.input.as_ref().map(|mut to| to.write(self.unwritten.as_slices().0)) {
            Some(Ok(count)) => drop(self.unwritten.drain(..count)),
            Some(Err(why)) if why.kind() == ErrorKind::WouldBlock => {}
            Some(Err(_)) | None => self.close_input(),
        }
    }

    fn close_input(&mut self) {
        self.pipes.input = None;
        self.unwritten.clear();
    }
}
