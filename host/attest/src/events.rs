//! What the host measures of a VM, as a TCG event log of the crypto-agile kind.
//!
//! An event is a line of text, `KEY VALUE`, and its digest is that of the text. So a log that gives
//! the quoted PCRs is true in every byte that means anything.

use std::fmt::Display;

use rekindle_format::Digest;

use crate::bytes::Reader;
use crate::tpm::wire::SHA256;

/// All that the guest starts from. Nothing extends it once the guest runs.
pub(crate) const BOOT_PCR: u8 = 9;
pub(crate) const IMA_PCR: u8 = 10;
/// What the attester enforces, and what happens later.
pub(crate) const RUN_PCR: u8 = 14;
pub(crate) const QUOTED_PCRS: [u8; 3] = [BOOT_PCR, IMA_PCR, RUN_PCR];

const NO_ACTION: u32 = 3;
/// The type whose digest is that of its text.
const EFI_ACTION: u32 = 0x8000_0007;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    pub pcr: u8,
    text: String,
}

impl Event {
    pub fn new(pcr: u8, key: &str, value: impl Display) -> Self {
        Self { pcr, text: format!("{key} {value}") }
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.text.as_bytes())
    }

    fn encode(&self) -> Vec<u8> {
        let [pcr, kind, count, size] =
            [self.pcr.into(), EFI_ACTION, 1, self.text.len() as u32].map(u32::to_le_bytes);
        let algorithm = SHA256.to_le_bytes();
        let digest = self.digest().0;
        [&pcr[..], &kind, &count, &algorithm, &digest, &size, self.text.as_bytes()].concat()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventLog(pub(crate) Vec<Event>);

impl EventLog {
    pub fn encode(&self) -> Vec<u8> {
        header().into_iter().chain(self.0.iter().flat_map(Event::encode)).collect()
    }

    /// Accepts only what [`Self::encode`] writes.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(&header()[..])?);
        let mut log = Self::default();
        while let Some([pcr, ..]) = reader.array::<46>() {
            let text =
                reader.array().and_then(|size| reader.take(u32::from_le_bytes(size) as usize));
            log.0.push(Event { pcr, text: str::from_utf8(text?).ok()?.to_owned() });
        }
        let is_ours = log.0.iter().all(|event| [BOOT_PCR, RUN_PCR].contains(&event.pcr));
        (is_ours && log.encode() == bytes).then_some(log)
    }

    /// The key and the value of each event.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|event| event.text.split_once(' '))
    }

    /// The first with that key.
    pub(crate) fn value(&self, key: &str) -> Option<&str> {
        self.entries().find(|entry| entry.0 == key).map(|entry| entry.1)
    }

    pub fn replay(&self, pcr: u8) -> Digest {
        replay(self.0.iter().filter(|event| event.pcr == pcr).map(Event::digest))
    }
}

/// The value of a PCR that was extended by each of these.
pub(crate) fn replay(digests: impl Iterator<Item = Digest>) -> Digest {
    digests.fold(Digest([0; 32]), |pcr, digest| Digest::of_parts(&[&pcr.0, &digest.0]))
}

/// An event in the old format, which says that the rest is in the new one, with SHA-256 alone.
fn header() -> Vec<u8> {
    // A client platform; version 2.0, with 64-bit words.
    let class = [0; 4];
    let version = [0, 2, 0, 2];
    let no_vendor_data = [0];
    let [algorithm, size] = [SHA256, 32].map(u16::to_le_bytes);
    let algorithms = [&1_u32.to_le_bytes()[..], &algorithm, &size].concat();
    let body = [&b"Spec ID Event03\0"[..], &class, &version, &algorithms, &no_vendor_data].concat();
    let [pcr, kind, size] = [0, NO_ACTION, body.len() as u32].map(u32::to_le_bytes);
    [&pcr[..], &kind, &[0; 20], &size, &body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_byte_gives_the_same_pcrs() {
        let log =
            EventLog(vec![Event::new(BOOT_PCR, "kernel", 1), Event::new(RUN_PCR, "rules", 2)]);
        let pcrs = |log: &EventLog| QUOTED_PCRS.map(|pcr| log.replay(pcr));
        assert_eq!(EventLog::decode(&log.encode()).as_ref(), Some(&log));
        for (at, bit) in (0..log.encode().len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut bytes = log.encode();
            bytes[at] ^= 1 << bit;
            assert!(EventLog::decode(&bytes).is_none_or(|it| pcrs(&it) != pcrs(&log)), "{at}");
        }
    }
}
