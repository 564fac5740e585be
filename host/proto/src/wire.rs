//! The bytes of the daemon's protocol. A reader ignores what follows the fields that it knows.

use rekindle_disk::{Answer, Ask, Checkpoint, Outgoing, Pass, Scope, Ticket};
use rekindle_format::Slots;

use crate::Control;

/// Each side starts with this: a magic, and the version in the last four bytes.
pub(crate) const GREETING: &[u8; 20] = b"rekindle-daemon\0\x01\0\0\0";
const MAGIC_SIZE: usize = 16;
const MAX_MESSAGE_SIZE: usize = 8 << 20;
const SCOPES: [Scope; 3] = [Scope::Ahead, Scope::Remote, Scope::All];

mod kind {
    pub const CONTROL: u8 = 1;
    pub const CANCEL: u8 = 2;
    pub const HASHES: u8 = 16;
    pub const BLOCKS: u8 = 17;
    pub const MEND: u8 = 18;
    pub const SURVEY: u8 = 19;
    pub const RECALL: u8 = 20;
    pub const RECORD: u8 = 21;
    pub const DATA: u8 = 32;
    pub const MENDED: u8 = 33;
    pub const CHECKPOINT: u8 = 34;
    pub const DONE: u8 = 35;
    pub const FAILED: u8 = 36;
    pub const WAITING: u8 = 37;
    pub const UNSTORED: u8 = 38;
    pub const FETCHED: u8 = 39;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the other side does not speak the daemon's protocol")]
    Magic,
    #[error("the other side speaks version {0} of the daemon's protocol, and this one version 1")]
    Version(u32),
    #[error("the other side sent a malformed message: {0}")]
    Malformed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Control(Box<Control>),
    Outgoing(Outgoing),
    Answer(Ticket, Answer),
}

impl From<Control> for Message {
    fn from(control: Control) -> Self {
        Self::Control(Box::new(control))
    }
}

pub(crate) fn check_greeting(greeting: &[u8; GREETING.len()]) -> Result<(), WireError> {
    let mut fields = Fields(greeting);
    if fields.take::<MAGIC_SIZE>()? != GREETING[..MAGIC_SIZE] {
        return Err(WireError::Magic);
    }
    let version = u32::from_le_bytes(fields.take()?);
    if greeting == GREETING { Ok(()) } else { Err(WireError::Version(version)) }
}

impl Message {
    /// Fails only for a path that is not UTF-8.
    pub fn encode(&self) -> Result<Vec<u8>, WireError> {
        Ok(match self {
            Self::Control(control) => {
                frame(kind::CONTROL, 0, &[&serde_json::to_vec(control).map_err(malformed)?])
            }
            Self::Outgoing(Outgoing::Cancel(ticket)) => frame(kind::CANCEL, *ticket, &[]),
            Self::Outgoing(Outgoing::Ask(ticket, ask)) => encode_ask(*ticket, ask),
            Self::Answer(ticket, answer) => encode_answer(*ticket, answer),
        })
    }

    /// The message that `bytes` start with, and its length. `None` if it is not all there yet.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, WireError> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_MESSAGE_SIZE {
            return Err(malformed("it is larger than 8 MiB"));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        Ok(Some((Self::decode_body(Fields(body))?, size_of::<u32>() + length)))
    }

    fn decode_body(mut fields: Fields) -> Result<Self, WireError> {
        let (kind, ticket) = (fields.byte()?, fields.number()?);
        let ask = |ask| Self::Outgoing(Outgoing::Ask(ticket, ask));
        let answer = |answer| Self::Answer(ticket, answer);
        Ok(match kind {
            kind::CONTROL => Self::Control(serde_json::from_slice(fields.0).map_err(malformed)?),
            kind::CANCEL => Self::Outgoing(Outgoing::Cancel(ticket)),
            kind::HASHES => {
                ask(Ask::Hashes { span: fields.number()?, urgent: fields.byte()? != 0 })
            }
            kind::BLOCKS => ask(Ask::Blocks { span: fields.number()?, slots: fields.slots()? }),
            kind::MEND => ask(Ask::Mend {
                span: fields.number()?,
                slots: fields.slots()?,
                scope: fields.choice(&SCOPES)?,
            }),
            kind::SURVEY => ask(Ask::Survey {
                span: fields.number()?,
                wrong: fields.slots()?,
                stray: fields.slots()?,
            }),
            kind::RECALL => ask(Ask::Recall),
            kind::RECORD => ask(Ask::Record(fields.checkpoint()?)),
            kind::DATA => answer(Answer::Data(fields.0.to_vec())),
            kind::MENDED => answer(Answer::Mended {
                repaired: fields.byte()?,
                left: fields.byte()?,
                failure: Some(fields.text()).filter(|text| !text.is_empty()),
            }),
            kind::CHECKPOINT => answer(Answer::Checkpoint(fields.checkpoint()?)),
            kind::DONE => answer(Answer::Done),
            kind::FAILED => answer(Answer::Failed(fields.text())),
            kind::WAITING => answer(Answer::Waiting(fields.text())),
            kind::UNSTORED => answer(Answer::Unstored(fields.text())),
            kind::FETCHED => answer(Answer::Fetched(fields.byte()?)),
            unknown => return Err(malformed(format!("its kind, {unknown}, is unknown"))),
        })
    }
}

fn encode_ask(ticket: Ticket, ask: &Ask) -> Vec<u8> {
    let with = |kind, span: &u64, fields: &[&[u8]]| {
        frame(kind, ticket, &[&span.to_le_bytes(), &fields.concat()])
    };
    match ask {
        Ask::Hashes { span, urgent } => with(kind::HASHES, span, &[&[u8::from(*urgent)]]),
        Ask::Blocks { span, slots } => with(kind::BLOCKS, span, &[&slots.0.to_le_bytes()]),
        Ask::Mend { span, slots, scope } => {
            with(kind::MEND, span, &[&slots.0.to_le_bytes(), &[*scope as u8]])
        }
        Ask::Survey { span, wrong, stray } => {
            with(kind::SURVEY, span, &[&wrong.0.to_le_bytes(), &stray.0.to_le_bytes()])
        }
        Ask::Recall => frame(kind::RECALL, ticket, &[]),
        Ask::Record(Checkpoint { pass, span }) => with(kind::RECORD, span, &[&[*pass as u8]]),
    }
}

fn encode_answer(ticket: Ticket, answer: &Answer) -> Vec<u8> {
    match answer {
        Answer::Data(data) => frame(kind::DATA, ticket, &[data]),
        Answer::Mended { repaired, left, failure } => {
            let failure = failure.as_deref().unwrap_or_default();
            frame(kind::MENDED, ticket, &[&[*repaired, *left], failure.as_bytes()])
        }
        Answer::Checkpoint(Checkpoint { pass, span }) => {
            frame(kind::CHECKPOINT, ticket, &[&span.to_le_bytes(), &[*pass as u8]])
        }
        Answer::Fetched(blocks) => frame(kind::FETCHED, ticket, &[&[*blocks]]),
        Answer::Done => frame(kind::DONE, ticket, &[]),
        Answer::Failed(text) => frame(kind::FAILED, ticket, &[text.as_bytes()]),
        Answer::Waiting(text) => frame(kind::WAITING, ticket, &[text.as_bytes()]),
        Answer::Unstored(text) => frame(kind::UNSTORED, ticket, &[text.as_bytes()]),
    }
}

fn frame(kind: u8, ticket: Ticket, fields: &[&[u8]]) -> Vec<u8> {
    let length = 1 + size_of::<Ticket>() + fields.iter().map(|field| field.len()).sum::<usize>();
    let head: [&[u8]; 3] = [&(length as u32).to_le_bytes(), &[kind], &ticket.to_le_bytes()];
    [&head, fields].concat().concat()
}

fn malformed(why: impl ToString) -> WireError {
    WireError::Malformed(why.to_string())
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (field, rest) =
            self.0.split_first_chunk().ok_or_else(|| malformed("it is too short"))?;
        self.0 = rest;
        Ok(*field)
    }

    fn byte(&mut self) -> Result<u8, WireError> {
        self.take().map(u8::from_le_bytes)
    }

    fn number(&mut self) -> Result<u64, WireError> {
        self.take().map(u64::from_le_bytes)
    }

    fn slots(&mut self) -> Result<Slots, WireError> {
        self.take().map(u128::from_le_bytes).map(Slots)
    }

    fn choice<T: Copy>(&mut self, choices: &[T]) -> Result<T, WireError> {
        choices
            .get(usize::from(self.byte()?))
            .copied()
            .ok_or_else(|| malformed("an unknown choice"))
    }

    fn checkpoint(&mut self) -> Result<Checkpoint, WireError> {
        Ok(Checkpoint { span: self.number()?, pass: self.choice(&Pass::ALL)? })
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(self.0).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Refusal;

    #[test]
    fn every_message_comes_back_and_waits_for_its_last_byte() {
        let (span, slots) = (1 << 20, Slots::one(127) | Slots::one(3));
        let asks = (SCOPES.map(|scope| Ask::Mend { span, slots, scope }).into_iter())
            .chain(Pass::ALL.map(|pass| Ask::Record(Checkpoint { pass, span })))
            .chain([Ask::Hashes { span, urgent: true }, Ask::Blocks { span, slots }, Ask::Recall])
            .chain([Ask::Survey { span, wrong: slots, stray: Slots::one(3) }]);
        let answers = [Answer::Failed, Answer::Waiting, Answer::Unstored]
            .map(|answer| answer("why".to_owned()))
            .into_iter()
            .chain([
                Answer::Data(vec![1, 2]),
                Answer::Fetched(3),
                Answer::Done,
                Answer::Checkpoint(Checkpoint::default()),
            ])
            .chain([None, Some("why".to_owned())].map(|failure| Answer::Mended {
                repaired: 1,
                left: 2,
                failure,
            }));
        let messages = (asks.map(|ask| Message::Outgoing(Outgoing::Ask(7, ask))))
            .chain(answers.map(|answer| Message::Answer(8, answer)))
            .chain([
                Message::Outgoing(Outgoing::Cancel(9)),
                Control::Refused(Refusal::trust("no")).into(),
            ]);
        for message in messages {
            let bytes = message.encode().unwrap();
            assert_eq!(Message::decode(&bytes[..bytes.len() - 1]), Ok(None));
            assert_eq!(Message::decode(&bytes), Ok(Some((message, bytes.len()))));
        }
    }

    /// Monitors outlive daemons, so these bytes may never change their meaning.
    #[test]
    fn the_encoding_is_fixed() {
        let ask = Ask::Mend { span: 2, slots: Slots(3), scope: Scope::Remote };
        let expected: [&[u8]; 5] = [
            &[34, 0, 0, 0, 18],
            &1_u64.to_le_bytes(),
            &2_u64.to_le_bytes(),
            &3_u128.to_le_bytes(),
            &[1],
        ];
        assert_eq!(Message::Outgoing(Outgoing::Ask(1, ask)).encode(), Ok(expected.concat()));
    }

    #[test]
    fn another_version_is_named() {
        assert_eq!(check_greeting(b"rekindle-daemon\0\x02\0\0\0"), Err(WireError::Version(2)));
        assert_eq!(check_greeting(b"GET / HTTP/1.1\r\nHost"), Err(WireError::Magic));
    }
}
