//! Sorts a guest's commands before its TPM sees them.
//!
//! The quoted PCRs change in one way only, which the attester logs and judges. Whatever else would
//! change them is refused.

use rekindle_format::Digest;
use rekindle_witness::Question;

use super::wire::{BANKS, FLUSH_CONTEXT, PCR_EXTEND, SHA256, SHUTDOWN};
use crate::bytes::Reader;
use crate::events::{IMA_PCR, QUOTED_PCRS};

const PCR_EVENT: u32 = 0x13c;
const EVENT_SEQUENCE_COMPLETE: u32 = 0x185;
const BAD_SIZE: u32 = 0x142;
/// What a real TPM says of a PCR that is not the caller's to extend.
const BAD_LOCALITY: u32 = 0x907;

#[derive(Debug, PartialEq, Eq)]
pub enum GuestCommand<'a> {
    Measurement(Digest),
    /// After it, the guest's kernel runs files without measuring them.
    Shutdown,
    /// Of the session or the object with this handle.
    Flush(u32),
    Question(Question, &'a [u8]),
    /// With this response code.
    Refused(u32),
    Other,
}

impl<'a> GuestCommand<'a> {
    pub fn parse(command: &'a [u8]) -> Self {
        let mut reader = Reader(command);
        let (Some(_tag), Some(size), Some(code)) = (reader.u16(), reader.u32(), reader.u32())
        else {
            return Self::Refused(BAD_SIZE);
        };
        if size as usize != command.len() {
            return Self::Refused(BAD_SIZE);
        }
        if let Some(question) = Question::from_code(code) {
            return Self::Question(question, reader.0);
        }
        let handle = reader.u32();
        let pcr = handle.and_then(|handle| u8::try_from(handle).ok());
        match (code, pcr.filter(|pcr| QUOTED_PCRS.contains(pcr))) {
            (SHUTDOWN, _) => Self::Shutdown,
            (FLUSH_CONTEXT, _) => handle.map_or(Self::Other, Self::Flush),
            (PCR_EXTEND, Some(IMA_PCR)) => {
                only_sha256(reader).map_or(Self::Refused(BAD_SIZE), Self::Measurement)
            }
            (PCR_EXTEND | PCR_EVENT | EVENT_SEQUENCE_COMPLETE, Some(_)) => {
                Self::Refused(BAD_LOCALITY)
            }
            _ => Self::Other,
        }
    }
}

/// An extension may name several banks, and one bank several times.
fn only_sha256(mut reader: Reader) -> Option<Digest> {
    let _sessions = reader.long()?;
    let count = reader.u32()?;
    let mut found = None;
    for _ in 0..count {
        let bank = reader.u16()?;
        let digest = reader.take(BANKS.iter().find(|(known, _)| *known == bank)?.1)?;
        if bank == SHA256 && found.replace(Digest(digest.try_into().ok()?)).is_some() {
            return None;
        }
    }
    found.filter(|_| reader.0.is_empty())
}

#[cfg(test)]
mod tests {
    use super::super::wire::authorized;
    use super::*;

    #[test]
    fn only_one_plain_extension_of_imas_pcr_passes() {
        let sha256 = [&SHA256.to_be_bytes()[..], &[7; 32]].concat();
        let once = [&[0, 0, 0, 2, 0, 4][..], &[1; 20], &sha256].concat();
        let twice = [&[0, 0, 0, 2][..], &sha256, &sha256].concat();
        for (code, pcr, body, expected) in [
            (PCR_EXTEND, 10, &once, GuestCommand::Measurement(Digest([7; 32]))),
            (PCR_EXTEND, 10, &twice, GuestCommand::Refused(BAD_SIZE)),
            (PCR_EXTEND, 9, &once, GuestCommand::Refused(BAD_LOCALITY)),
            (PCR_EXTEND, 14, &once, GuestCommand::Refused(BAD_LOCALITY)),
            (PCR_EVENT, 10, &once, GuestCommand::Refused(BAD_LOCALITY)),
            (EVENT_SEQUENCE_COMPLETE, 14, &once, GuestCommand::Refused(BAD_LOCALITY)),
            (PCR_EXTEND, 16, &once, GuestCommand::Other),
        ] {
            let command = authorized(code, &[pcr], b"", body);
            assert_eq!(GuestCommand::parse(&command), expected);
            assert_eq!(GuestCommand::parse(&command[1..]), GuestCommand::Refused(BAD_SIZE));
        }
    }
}
