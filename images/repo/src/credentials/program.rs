//! Runs a program that hands out credentials. Only the process's own configuration can name one.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::MAX_FILE_SIZE;

/// Less than a request may take, so that the program is named as the cause.
const TIME_LIMIT: Duration = Duration::from_secs(8);

pub(super) struct Output {
    pub is_success: bool,
    pub bytes: Vec<u8>,
}

/// Blocks. What the program says on its standard error is dropped, because it may hold a secret.
pub(super) fn run(command: &mut Command, input: &str) -> io::Result<Output> {
    let (output, writer) = io::pipe()?;
    // A process that the program leaves behind may hold the pipe open.
    rustix::io::ioctl_fionbio(&output, true)?;
    let mut child = command.stdin(Stdio::piped()).stdout(writer).stderr(Stdio::null()).spawn()?;
    // A program that does not read has its say through its exit status.
    let _ = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
    let mut output = output.take(MAX_FILE_SIZE);
    let mut bytes = Vec::new();
    let start = Instant::now();
    loop {
        let status = child.try_wait()?;
        let _ = output.read_to_end(&mut bytes);
        if let Some(status) = status {
            return Ok(Output { is_success: status.success(), bytes });
        }
        if start.elapsed() > TIME_LIMIT {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::other(format!("it did not end in {} s", TIME_LIMIT.as_secs())));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
