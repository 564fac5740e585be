//! A VM's TPM, and the few commands that the attester gives it.
//!
//! As firmware would, the attester takes the platform hierarchy for itself. Its key lives there, so the
//! guest can clear or lock out its TPM and neither use nor remove that key.

mod guest;
mod swtpm;

use std::io;
use std::time::Duration;

use rekindle_format::Digest;
use rekindle_trust::PCR_COUNT;
use rekindle_witness::{HEADER_BYTES, message};

pub use self::guest::GuestCommand;
use self::swtpm::{State, Swtpm};
use crate::bytes::{Reader, long, short};
use crate::quote::{Quote, widen};

pub(crate) const SHA256: u16 = 0x0b;
pub(crate) const ECDSA: u16 = 0x18;
/// Each bank that `swtpm` has, and the size of its digests.
const BANKS: [(u16, usize); 4] = [(0x04, 20), (SHA256, 32), (0x0c, 48), (0x0d, 64)];
const NULL: u16 = 0x10;
const ECC: u16 = 0x23;
const P256: u16 = 3;
/// Made inside and fixed there; used by password, outside the lock-out; signs only the TPM's own data.
const KEY_ATTRIBUTES: u32 = 0x0005_0472;

const PLATFORM: u32 = 0x4000_000c;
const PASSWORD_SESSION: u32 = 0x4000_0009;
const KEY: u32 = 0x8180_0000;

const EVICT_CONTROL: u32 = 0x120;
const HIERARCHY_CHANGE_AUTH: u32 = 0x129;
const PCR_ALLOCATE: u32 = 0x12b;
const CREATE_PRIMARY: u32 = 0x131;
const STARTUP: u32 = 0x144;
const SHUTDOWN: u32 = 0x145;
const QUOTE: u32 = 0x158;
const FLUSH_CONTEXT: u32 = 0x165;
const PCR_EXTEND: u32 = 0x182;
const CLEAR: [u8; 2] = [0, 0];

pub(crate) struct Tpm {
    swtpm: Swtpm,
    password: [u8; 32],
    key: Vec<u8>,
}

impl Tpm {
    /// One that has never been used.
    pub fn new(program: &std::path::Path) -> io::Result<Self> {
        let (state, password) = (State::new()?, crate::random()?);
        let start = || {
            let mut tpm = Self { swtpm: Swtpm::start(program, &state)?, password, key: Vec::new() };
            tpm.run(message(STARTUP, &CLEAR)).map(|_| tpm)
        };
        // A bank that nobody extends could be made to show anything. The change takes a restart.
        let mut first = start()?;
        let banks = BANKS.map(|(bank, _)| {
            let pcrs = if bank == SHA256 { 0xff } else { 0 };
            [&bank.to_be_bytes()[..], &[3], &[pcrs; 3]].concat()
        });
        let banks = [&(BANKS.len() as u32).to_be_bytes()[..], &banks.concat()].concat();
        first.run(authorized(PCR_ALLOCATE, &[PLATFORM], b"", &banks))?;
        first.run(message(SHUTDOWN, &CLEAR))?;
        drop(first);

        let mut tpm = start()?;
        tpm.make_key()?;
        tpm.run(authorized(HIERARCHY_CHANGE_AUTH, &[PLATFORM], b"", &short(&crate::random()?)))?;
        Ok(tpm)
    }

    fn make_key(&mut self) -> io::Result<()> {
        let words = |words: &[u16]| Vec::from_iter(words.iter().flat_map(|it| it.to_be_bytes()));
        let public = [
            words(&[ECC, SHA256]),
            KEY_ATTRIBUTES.to_be_bytes().into(),
            // No policy and no cipher; the scheme and the curve; no derivation and no seed.
            words(&[0, NULL, ECDSA, SHA256, P256, NULL, 0, 0]),
        ]
        .concat();
        let secrets = [short(&self.password), short(b"")].concat();
        let parameters = [short(&secrets), short(&public), short(b""), vec![0; 4]].concat();
        let made = self.run(authorized(CREATE_PRIMARY, &[PLATFORM], b"", &parameters))?;
        let parse = || {
            let mut made = Reader(&made);
            let handle = made.u32()?;
            let mut point = Reader(Reader(made.long()?).short()?.get(public.len() - 4..)?);
            Some((handle, [vec![4], widen(point.short()?), widen(point.short()?)].concat()))
        };
        let (handle, key) = parse().ok_or(io::ErrorKind::InvalidData)?;
        self.key = key;
        self.run(authorized(EVICT_CONTROL, &[PLATFORM, handle], b"", &KEY.to_be_bytes()))?;
        self.run(message(FLUSH_CONTEXT, &handle.to_be_bytes())).map(drop)
    }

    pub fn extend(&mut self, pcr: u8, digest: &Digest) -> io::Result<()> {
        let digests = [&1_u32.to_be_bytes()[..], &SHA256.to_be_bytes(), &digest.0].concat();
        self.run(authorized(PCR_EXTEND, &[pcr.into()], b"", &digests)).map(drop)
    }

    pub fn quote(&mut self, pcrs: &[u8], nonce: &Digest) -> io::Result<Quote> {
        let pcrs = selection(pcrs.iter().copied()).ok_or(io::ErrorKind::InvalidInput)?;
        let parameters = [short(&nonce.0), NULL.to_be_bytes().into(), pcrs].concat();
        let quoted = self.run(authorized(QUOTE, &[KEY], &self.password.clone(), &parameters))?;
        let parse = || {
            let mut quoted = Reader(Reader(&quoted).long()?);
            let (message, signature) = (quoted.short()?.to_vec(), quoted.0.to_vec());
            Some(Quote { key: self.key.clone(), message, signature })
        };
        parse().ok_or(io::ErrorKind::InvalidData.into())
    }

    /// `command` is well framed: see [`GuestCommand`].
    pub fn relay(&mut self, command: &[u8]) -> io::Result<Vec<u8>> {
        self.swtpm.exchange(command)
    }

    /// Returns the body of a successful response.
    fn run(&mut self, command: Vec<u8>) -> io::Result<Vec<u8>> {
        let mut response = self.swtpm.exchange(&command)?;
        match code(&response) {
            Some(0) => Ok(response.split_off(HEADER_BYTES)),
            failure => {
                let [command, failure] = [code(&command), failure].map(Option::unwrap_or_default);
                Err(io::Error::other(format!(
                    "it answers the command {command:#x} with {failure:#x}"
                )))
            }
        }
    }
}

/// Below the monitor's own patience with its attester.
const TIMEOUT: Duration = Duration::from_secs(15);

/// That of a command or a response.
pub(crate) fn code(message: &[u8]) -> Option<u32> {
    Reader(message.get(HEADER_BYTES - 4..)?).u32()
}

/// A `TPML_PCR_SELECTION` of the SHA-256 bank. `None` if one of them is no PCR.
pub(crate) fn selection(mut pcrs: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let bits = pcrs.try_fold(0_u32, |bits, pcr| (pcr < PCR_COUNT).then(|| bits | 1 << pcr))?;
    Some([&1_u32.to_be_bytes()[..], &SHA256.to_be_bytes(), &[3], &bits.to_le_bytes()[..3]].concat())
}

/// A command whose first handle takes a password.
fn authorized(code: u32, handles: &[u32], password: &[u8], parameters: &[u8]) -> Vec<u8> {
    let handles = Vec::from_iter(handles.iter().flat_map(|handle| handle.to_be_bytes()));
    // It has no nonce and no attributes.
    let session = [&PASSWORD_SESSION.to_be_bytes()[..], &[0; 3], &short(password)].concat();
    let mut command = message(code, &[&handles, &long(&session), parameters].concat());
    command[1] = guest::SESSIONS;
    command
}
