//! What the host and the agent tell each other through a small drive: the mailbox. Unlike vsock, it
//! works on every kernel, and can be read after the guest has gone.
//!
//! The host fills it with a [`Job`]. The agent overwrites the start with an [`Outcome`] as soon as the
//! program has ended, and again before it powers off. Each is a magic, JSON and a NUL.

use std::io::{self, BufRead, BufReader, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::{Ended, ProcessSpec};

const JOB_MAGIC: &[u8] = b"rekindle-job 2\n";
const OUTCOME_MAGIC: &[u8] = b"rekindle-outcome 2\n";
pub const MAILBOX_BYTES: u64 = 4 << 20;
const OUTCOME_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// Opens the channel both ways. Other users of the host or the guest may reach its sockets.
    pub secret: String,
    pub hostname: String,
    pub program: ProcessSpec,
    /// In the order in which to mount them.
    pub mounts: Vec<Mount>,
    /// If not, a kernel without vsock will do, and the program's output goes to the console.
    pub needs_channel: bool,
    /// Whether the host may run further processes and copy files.
    pub allows_entry: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub source: MountSource,
    pub path: String,
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSource {
    /// The host's shared folder or file of this number.
    Share { number: usize, is_folder: bool },
    /// The folder [`VOLUME_FOLDER`] on this drive, where the root is drive 0.
    Drive(u8),
}

/// Not the root, where `lost+found` would make a database think that it is in use.
pub const VOLUME_FOLDER: &str = "data";

impl Job {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let bytes = encode(JOB_MAGIC, self)?;
        match bytes.len() as u64 <= MAILBOX_BYTES {
            true => Ok(bytes),
            false => Err(io::Error::other("the arguments and variables take more than 4 MiB")),
        }
    }

    pub fn read(mailbox: impl Read) -> Option<Self> {
        decode(JOB_MAGIC, mailbox.take(MAILBOX_BYTES))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub ended: Ended,
    /// The guest may still hold output, and writes that the program did not flush.
    pub is_flushing: bool,
}

impl Outcome {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = encode(OUTCOME_MAGIC, self)?;
        bytes.resize(OUTCOME_BYTES, 0);
        Ok(bytes)
    }

    pub fn read(mailbox: impl Read) -> Option<Self> {
        decode(OUTCOME_MAGIC, mailbox.take(OUTCOME_BYTES as u64))
    }
}

fn encode(magic: &[u8], value: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok([magic, &serde_json::to_vec(value)?, b"\0"].concat())
}

fn decode<T: DeserializeOwned>(magic: &[u8], from: impl Read) -> Option<T> {
    let mut bytes = Vec::new();
    BufReader::new(from).read_until(0, &mut bytes).ok()?;
    serde_json::from_slice(bytes.strip_prefix(magic)?.strip_suffix(b"\0")?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_empty_and_odd_arguments() {
        let mut job = Job::default();
        job.program.arguments = ["sh", "", "a=b\n\0", &"é".repeat(6000)].map(String::from).into();
        let bytes = job.encode().unwrap();
        assert_eq!(Job::read(&bytes[..]), Some(job));
        assert_eq!(Outcome::read(&bytes[..]), None);
    }

    #[test]
    fn any_outcome_fits_and_cannot_forge_a_line() {
        let ended = Ended::failure(127, format!("a\nb{}", "\"".repeat(6000)));
        let bytes = Outcome { ended, is_flushing: true }.encode().unwrap();
        let back = Outcome::read(&bytes[..]).unwrap();
        assert!(back.is_flushing && back.ended.status == 127);
        assert!(back.ended.error.unwrap().to_string().starts_with("a b\"\""));
    }
}
