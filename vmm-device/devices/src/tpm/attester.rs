//! What a monitor and its VM's attester say to each other. `docs/format.md` describes the wire.
//!
//! The monitor has one request open at a time. A [`Notice`] of a violation comes before the answer
//! to the request that caused it.

use std::io::{self, Read, Write};

use rekindle_format::{Digest, FileList, ImageRef};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What each side sends first.
pub const GREETING: &[u8] = b"rekindle-attester 2\n";
/// Of a TPM's command or response.
pub const MAX_TPM_MESSAGE: usize = 3968;
/// Of guest memory, in a [`Request::Memory`].
pub const MEMORY_BYTES: usize = 1024;
const MAX_JSON: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// The first. Its payload is the release's list of files, if it has one.
    Boot(Box<BootReport>),
    /// Its payload is a command of the guest's, and that of the answer is the response.
    Tpm,
    /// Before a live patch is applied. It is not, if this is refused.
    Patch {
        manifest: String,
    },
    /// The patches whose code is known to run. It comes before a revert, and after an apply.
    InForce {
        patches: Vec<ImageRef>,
    },
    /// Follows a [`Notice::Read`], and is answered in place of the TPM command that caused that.
    Memory,
    Status,
}

/// What the monitor has loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootReport {
    /// That of the release that the boot source names.
    pub manifest: Option<String>,
    /// The root hash of the root drive, if that is a verified one.
    pub root: Option<Digest>,
    /// The root drive may hold writes from before this boot.
    pub keeps_overlay: bool,
    pub kernel: Digest,
    pub relocations: Option<Digest>,
    pub initrd: Option<Digest>,
    pub cmdline: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Notice {
    Done,
    Refused {
        message: String,
    },
    Status(Status),
    /// The guest's guard names a file at this physical address.
    Read {
        address: u64,
    },
    /// Answers no request, and is sent once.
    Violated(Violation),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub violation: Option<Violation>,
    /// As in `known_hosts`, without the host's name.
    pub ssh_host_key: Option<String>,
    pub measurements: u64,
    pub signatures: u64,
    pub refused_signatures: u64,
    pub permits: Vec<PermitStatus>,
}

/// A permit that is in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PermitStatus {
    pub id: Digest,
    pub label: String,
    /// How many it allows.
    pub files: usize,
    /// In RFC 3339's form.
    pub expires: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// There is no policy.
    #[default]
    Unjudged,
    /// The boot conforms, and the guest has measured nothing yet.
    Starting,
    /// A patch that the policy requires is not in force. That can change.
    Unpatched,
    Conforming,
    Violated,
}

/// The first thing that does not conform.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Violation {
    pub reason: String,
    /// Of the file that the guest ran, if that is the cause.
    pub digest: Option<Digest>,
    /// As the guest reports it.
    pub file: Option<String>,
}

impl Violation {
    pub fn new(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), digest: None, file: None }
    }
}

/// Sends ours, and checks the peer's.
pub fn greet(stream: &mut (impl Read + Write)) -> io::Result<()> {
    let mut theirs = [0; GREETING.len()];
    stream.write_all(GREETING).and_then(|()| stream.read_exact(&mut theirs))?;
    let unknown = || io::Error::other("it speaks another protocol, or another version of this one");
    (theirs == GREETING).then_some(()).ok_or_else(unknown)
}

pub fn send(mut stream: impl Write, message: &impl Serialize, payload: &[u8]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let sizes = [json.len(), payload.len()].map(|size| (size as u32).to_le_bytes());
    stream.write_all(&[sizes.as_flattened(), &json, payload].concat())
}

pub fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<(T, Vec<u8>)> {
    let mut sizes = [[0; 4]; 2];
    stream.read_exact(sizes.as_flattened_mut())?;
    let [json, payload] = sizes.map(|size| u32::from_le_bytes(size) as usize);
    if json > MAX_JSON || payload > FileList::MAX_SIZE {
        return Err(io::Error::other("a message is too large"));
    }
    let mut bytes = vec![0; json + payload];
    stream.read_exact(&mut bytes)?;
    let payload = bytes.split_off(json);
    Ok((serde_json::from_slice(&bytes)?, payload))
}
