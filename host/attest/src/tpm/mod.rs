//! A VM's TPM, and the few commands that the attester gives it.
//!
//! As firmware would, the attester takes the platform hierarchy for itself. Its key lives there, so the
//! guest can clear or lock out its TPM and neither use nor remove that key.

mod guest;
mod swtpm;
pub(crate) mod wire;

use std::io;

use rekindle_format::Digest;
use rekindle_trust::pad_scalar;
use rekindle_witness::{HEADER_BYTES, message};

pub use self::guest::GuestCommand;
use self::swtpm::{State, Swtpm};
use self::wire::{
    BANKS, CLEAR, CREATE_PRIMARY, ECC, ECDSA, EVICT_CONTROL, FLUSH_CONTEXT, HIERARCHY_CHANGE_AUTH,
    NULL, P256, PCR_ALLOCATE, PCR_EXTEND, PLATFORM, QUOTE, SHA256, SHUTDOWN, STARTUP, authorized,
    code, selection,
};
use crate::bytes::{Reader, short};
use crate::quote::Quote;

/// Made inside and fixed there; used by password, outside the lock-out; signs only the TPM's own data.
const KEY_ATTRIBUTES: u32 = 0x0005_0472;
const KEY: u32 = 0x8180_0000;

pub(crate) struct Tpm {
    swtpm: Swtpm,
    password: [u8; 32],
    key: Vec<u8>,
}

impl Tpm {
    /// One that has never been used.
    pub fn new(program: &std::path::Path) -> io::Result<Self> {
        let state = State::new()?;
        let password = crate::random()?;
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
            Some((
                handle,
                [vec![4], pad_scalar(point.short()?), pad_scalar(point.short()?)].concat(),
            ))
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
            let message = quoted.short()?.to_vec();
            let signature = quoted.0.to_vec();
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
