//! This process's terminal. It is owned here, so that it is restored however the monitor ends.

use std::io::{self, PipeWriter, Read, Write};

use rekindle_sandbox::WindowSize;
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

pub fn window_size() -> WindowSize {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin()));
    let size = size.ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col }).unwrap_or_default()
}

/// Each key goes to the guest, Ctrl-C included. Dropping it restores the terminal.
pub struct RawTerminal {
    before: Termios,
}

impl RawTerminal {
    /// For a terminal in the guest, which ends its lines itself.
    pub fn new() -> io::Result<Self> {
        Self::with(|_, _| {})
    }

    fn with(adjust: impl FnOnce(&mut Termios, &Termios)) -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        adjust(&mut raw, &before);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { before })
    }

    /// For the serial console. One key ends it.
    pub fn forward(
        mut guest: PipeWriter,
        on_escape: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        // The monitor's log, and a program's output, end their lines with a bare newline.
        let terminal = Self::with(|raw, before| raw.output_modes = before.output_modes)?;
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
