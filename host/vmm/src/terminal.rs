//! A terminal on standard input hands each key to the guest, as it does under Firecracker.

use std::io;
use std::sync::OnceLock;

use rustix::termios::{self, LocalModes, OptionalActions, Termios};

static BEFORE: OnceLock<Termios> = OnceLock::new();

/// Leaves alone a terminal that another job has in the foreground.
pub(crate) fn take() {
    let is_ours = termios::tcgetpgrp(io::stdin())
        .is_ok_and(|group| group.as_raw_pid() == nix::unistd::getpgrp().as_raw());
    if let Some(before) = termios::tcgetattr(io::stdin()).ok().filter(|_| is_ours) {
        let mut raw = BEFORE.get_or_init(|| before).clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw);
    }
}

pub fn restore() {
    if let Some(before) = BEFORE.get() {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, before);
    }
}
