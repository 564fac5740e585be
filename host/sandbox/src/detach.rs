//! Starts the process that keeps a detached VM.
//!
//! A keeper prints its VM's name once that is ready, or else says why not and exits.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rekindle_disk::protocol::Refusal;

use crate::monitor::memory_file;
use crate::name::Name;

const MAX_SAID_BYTES: u64 = 64 << 10;

pub struct Launch {
    /// Or the keeper's exit status.
    pub name: Result<Name, u8>,
    /// Its standard error so far.
    pub said: String,
}

impl Launch {
    /// What the keeper has said is the error, if it has ended.
    pub fn into_name(self) -> Result<Name, Refusal> {
        self.name.map_err(|status| {
            let why = self.said.trim().trim_start_matches("rekindle: ");
            let is_trust = status == Refusal::trust("").exit_status();
            if is_trust { Refusal::trust(why) } else { Refusal::failed(why) }
        })
    }
}

/// Returns once the VM is ready, or the keeper has ended.
pub fn launch(mut keeper: Command, input: &[u8]) -> io::Result<Launch> {
    let mut request = memory_file("request")?;
    request.write_all(input).and_then(|()| request.rewind())?;
    let mut errors = memory_file("errors")?;
    let mut child =
        keeper.stdin(request).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn()?;
    let mut line = String::new();
    child.stdout.take().map(|output| BufReader::new(output).read_line(&mut line)).transpose()?;
    let name = match line.trim_end().parse() {
        Ok(name) => {
            std::thread::Builder::new().name("reaper".into()).spawn(move || child.wait())?;
            Ok(name)
        }
        Err(_) => {
            let status = child.wait()?;
            let status = status.code().or(status.signal().map(|signal| 128 + signal));
            Err(status.unwrap_or(1).max(1) as u8)
        }
    };
    let mut said = Vec::new();
    errors.rewind().and_then(|()| errors.take(MAX_SAID_BYTES).read_to_end(&mut said))?;
    Ok(Launch { name, said: String::from_utf8_lossy(&said).into_owned() })
}
