//! The interactive console: each key goes to the guest, Ctrl-C included, but for the one that ends it.
//!
//! This process owns the terminal, so that it is restored however the monitor ends.

use std::io::{self, PipeWriter, Read, Write};

use rustix::fs::OFlags;
use rustix::termios::{self, OptionalActions, Termios};

use crate::output::note;

/// Ctrl-].
const ESCAPE: u8 = 0x1d;

/// Whether standard input is a terminal, with this process in its foreground.
pub fn is_in_foreground() -> bool {
    let own = nix::unistd::getpgrp().as_raw();
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group.as_raw_pid() == own)
}

/// Dropping it restores the terminal.
pub struct RawTerminal {
    before: Termios,
}

impl RawTerminal {
    pub fn forward(
        mut guest: PipeWriter,
        on_escape: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let terminal = Self { before: termios::tcgetattr(io::stdin())? };
        let mut raw = terminal.before.clone();
        raw.make_raw();
        // The monitor's log, and a program's output, end their lines with a bare newline.
        raw.output_modes = terminal.before.output_modes;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        // A guest that reads nothing loses keys, so that the escape always works.
        rustix::fs::fcntl_setfl(&guest, OFlags::NONBLOCK)?;
        note("Ctrl-] ends the VM.");
        let copy = move || {
            let mut keys = [0; 256];
            while let Ok(count @ 1..) = io::stdin().read(&mut keys) {
                if keys[..count].contains(&ESCAPE) {
                    return on_escape();
                }
                let _ = guest.write_all(&keys[..count]);
            }
        };
        std::thread::Builder::new().name("keyboard".to_owned()).spawn(copy).map(|_| terminal)
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
    }
}
