//! Joins a process in a guest to this one's standard streams and signals. Comments on fields are the
//! help text.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;

use clap::Args;
use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{Process, Stream, Terminal, parse_variable};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};

use crate::signals;
use crate::terminal::{RawTerminal, window_size};

const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
/// So many of SIGINT and SIGTERM reach a process that ignores them.
const PATIENCE: usize = 2;

#[derive(Args)]
pub struct ProcessFlags {
    /// Give it this command's standard input
    #[arg(long, short)]
    pub interactive: bool,
    /// Give it a terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Set a variable for it; may be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub env: Vec<String>,
    /// Run it as this user, by name or number
    #[arg(long, short, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    /// Run it in this folder
    #[arg(long, short, value_name = "PATH")]
    pub workdir: Option<String>,
}

impl ProcessFlags {
    pub fn terminal(&self) -> Option<Terminal> {
        self.tty.then(|| Terminal::Pseudo(window_size()))
    }

    /// Starts to pass input on.
    pub fn attach(&self, process: &Arc<Process>) -> Result<Option<RawTerminal>, Refusal> {
        let is_raw = self.interactive && self.tty && io::stdin().is_terminal();
        let terminal = is_raw.then(RawTerminal::new).transpose().map_err(no_terminal)?;
        if self.interactive {
            let process = process.clone();
            let feed = move || process.feed(Blocking(io::stdin()));
            thread::Builder::new().name("input".into()).spawn(feed).map_err(no_terminal)?;
        }
        Ok(terminal)
    }
}

pub fn no_terminal(why: io::Error) -> Refusal {
    Refusal::failed(format!("cannot use the terminal: {why}"))
}

/// Passes signals to what `process` gives. If that is nothing, or ignores them, it calls `give_up`
/// once, and the next signal ends this process.
pub fn forward_signals(
    process: impl Fn() -> Option<Arc<Process>> + Send + 'static,
    give_up: impl FnOnce(i32) + Send + 'static,
) -> Result<(), Refusal> {
    let mut give_up = Some(give_up);
    let mut ignored = 0;
    signals::on_each(&FORWARDED, move |signal| {
        ignored += usize::from(signal == SIGINT || signal == SIGTERM);
        match process().filter(|_| ignored <= PATIENCE) {
            // A guest that hangs must not hold up the next signal.
            Some(process) => drop(thread::Builder::new().spawn(move || match signal {
                SIGWINCH => process.resize(window_size()),
                _ => process.signal(signal),
            })),
            None if signal == SIGWINCH => {}
            None => match give_up.take() {
                Some(give_up) => give_up(signal),
                None => drop(signal_hook::low_level::emulate_default_handler(signal)),
            },
        }
    })
}

/// Passes the bytes on at once, as they are.
pub fn write(stream: Stream, mut data: &[u8]) -> io::Result<()> {
    let to =
        if stream == Stream::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    while !data.is_empty() {
        data = &data[when_ready(to, PollFlags::OUT, || rustix::io::write(to, data))?..];
    }
    Ok(())
}

struct Blocking<T>(T);

impl<T: AsFd> io::Read for Blocking<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        when_ready(&self.0, PollFlags::IN, || rustix::io::read(&self.0, &mut *buffer))
    }
}

/// Whoever shares a standard stream may have made it non-blocking.
fn when_ready(
    file: impl AsFd,
    event: PollFlags,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&file, event)], None),
            result => return Ok(result?),
        }
    }
}

/// A reader that has gone, as `head` does, is no failure.
pub fn unless_unread(result: io::Result<()>) -> Result<(), Refusal> {
    match result {
        Err(why) if why.kind() != ErrorKind::BrokenPipe => Err(Refusal::failed(why)),
        _ => Ok(()),
    }
}
