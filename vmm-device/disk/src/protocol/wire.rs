//! The bytes of the daemon's protocol. A reader ignores what follows the fields that it knows.

use rekindle_format::Slots;

use crate::protocol::{
    Checkpoint, ClientMessage, Control, Pass, Request, RequestId, Response, Scope,
};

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
    pub const REPAIR: u8 = 18;
    pub const SURVEY: u8 = 19;
    pub const RECALL: u8 = 20;
    pub const RECORD: u8 = 21;
    pub const DATA: u8 = 32;
    pub const REPAIRED: u8 = 33;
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
    ClientMessage(ClientMessage),
    Response(RequestId, Response),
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
            Self::ClientMessage(ClientMessage::Cancel(request_id)) => {
                frame(kind::CANCEL, *request_id, &[])
            }
            Self::ClientMessage(ClientMessage::Request(request_id, request)) => {
                encode_request(*request_id, request)
            }
            Self::Response(request_id, response) => encode_response(*request_id, response),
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
        let kind = fields.byte()?;
        let request_id = fields.number()?;
        let request = |request| Self::ClientMessage(ClientMessage::Request(request_id, request));
        let response = |response| Self::Response(request_id, response);
        Ok(match kind {
            kind::CONTROL => Self::Control(serde_json::from_slice(fields.0).map_err(malformed)?),
            kind::CANCEL => Self::ClientMessage(ClientMessage::Cancel(request_id)),
            kind::HASHES => {
                request(Request::Hashes { span: fields.number()?, urgent: fields.byte()? != 0 })
            }
            kind::BLOCKS => {
                request(Request::Blocks { span: fields.number()?, slots: fields.slots()? })
            }
            kind::REPAIR => request(Request::Repair {
                span: fields.number()?,
                slots: fields.slots()?,
                scope: fields.choice(&SCOPES)?,
            }),
            kind::SURVEY => request(Request::Survey {
                span: fields.number()?,
                wrong: fields.slots()?,
                stray: fields.slots()?,
            }),
            kind::RECALL => request(Request::Recall),
            kind::RECORD => request(Request::Record(fields.checkpoint()?)),
            kind::DATA => response(Response::Data(fields.0.to_vec())),
            kind::REPAIRED => response(Response::Repaired {
                repaired: fields.byte()?,
                left: fields.byte()?,
                failure: Some(fields.text()).filter(|text| !text.is_empty()),
            }),
            kind::CHECKPOINT => response(Response::Checkpoint(fields.checkpoint()?)),
            kind::DONE => response(Response::Done),
            kind::FAILED => response(Response::Failed(fields.text())),
            kind::WAITING => response(Response::Waiting(fields.text())),
            kind::UNSTORED => response(Response::Unstored(fields.text())),
            kind::FETCHED => response(Response::Fetched(fields.byte()?)),
            unknown => return Err(malformed(format!("its kind, {unknown}, is unknown"))),
        })
    }
}

fn encode_request(request_id: RequestId, request: &Request) -> Vec<u8> {
    let with = |kind, span: &u64, fields: &[&[u8]]| {
        frame(kind, request_id, &[&span.to_le_bytes(), &fields.concat()])
    };
    match request {
        Request::Hashes { span, urgent } => with(kind::HASHES, span, &[&[u8::from(*urgent)]]),
        Request::Blocks { span, slots } => with(kind::BLOCKS, span, &[&slots.0.to_le_bytes()]),
        Request::Repair { span, slots, scope } => {
            with(kind::REPAIR, span, &[&slots.0.to_le_bytes(), &[*scope as u8]])
        }
        Request::Survey { span, wrong, stray } => {
            with(kind::SURVEY, span, &[&wrong.0.to_le_bytes(), &stray.0.to_le_bytes()])
        }
        Request::Recall => frame(kind::RECALL, request_id, &[]),
        Request::Record(Checkpoint { pass, span }) => with(kind::RECORD, span, &[&[*pass as u8]]),
    }
}

fn encode_response(request_id: RequestId, response: &Response) -> Vec<u8> {
    match response {
        Response::Data(data) => frame(kind::DATA, request_id, &[data]),
        Response::Repaired { repaired, left, failure } => {
            let failure = failure.as_deref().unwrap_or_default();
            frame(kind::REPAIRED, request_id, &[&[*repaired, *left], failure.as_bytes()])
        }
        Response::Checkpoint(Checkpoint { pass, span }) => {
            frame(kind::CHECKPOINT, request_id, &[&span.to_le_bytes(), &[*pass as u8]])
        }
        Response::Fetched(blocks) => frame(kind::FETCHED, request_id, &[&[*blocks]]),
        Response::Done => frame(kind::DONE, request_id, &[]),
        Response::Failed(text) => frame(kind::FAILED, request_id, &[text.as_bytes()]),
        Response::Waiting(text) => frame(kind::WAITING, request_id, &[text.as_bytes()]),
        Response::Unstored(text) => frame(kind::UNSTORED, request_id, &[text.as_bytes()]),
    }
}

fn frame(kind: u8, request_id: RequestId, fields: &[&[u8]]) -> Vec<u8> {
    let length = 1 + size_of::<RequestId>() + fields.iter().map(|field| field.len()).sum::<usize>();
    let head: [&[u8]; 3] = [&(length as u32).to_le_bytes(), &[kind], &request_id.to_le_bytes()];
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
    use crate::protocol::Refusal;

    #[test]
    fn every_message_comes_back_and_waits_for_its_last_byte() {
        let span = 1 << 20;
        let slots = Slots::one(127) | Slots::one(3);
        let requests = (SCOPES.map(|scope| Request::Repair { span, slots, scope }).into_iter())
            .chain(Pass::ALL.map(|pass| Request::Record(Checkpoint { pass, span })))
            .chain([
                Request::Hashes { span, urgent: true },
                Request::Blocks { span, slots },
                Request::Recall,
            ])
            .chain([Request::Survey { span, wrong: slots, stray: Slots::one(3) }]);
        let responses = [Response::Failed, Response::Waiting, Response::Unstored]
            .map(|response| response("why".to_owned()))
            .into_iter()
            .chain([
                Response::Data(vec![1, 2]),
                Response::Fetched(3),
                Response::Done,
                Response::Checkpoint(Checkpoint::default()),
            ])
            .chain([None, Some("why".to_owned())].map(|failure| Response::Repaired {
                repaired: 1,
                left: 2,
                failure,
            }));
        let messages = (requests
            .map(|request| Message::ClientMessage(ClientMessage::Request(7, request))))
        .chain(responses.map(|response| Message::Response(8, response)))
        .chain([
            Message::ClientMessage(ClientMessage::Cancel(9)),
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
        let request = Request::Repair { span: 2, slots: Slots(3), scope: Scope::Remote };
        let expected: [&[u8]; 5] = [
            &[34, 0, 0, 0, 18],
            &1_u64.to_le_bytes(),
            &2_u64.to_le_bytes(),
            &3_u128.to_le_bytes(),
            &[1],
        ];
        assert_eq!(
            Message::ClientMessage(ClientMessage::Request(1, request)).encode(),
            Ok(expected.concat())
        );
    }

    #[test]
    fn another_version_is_named() {
        assert_eq!(check_greeting(b"rekindle-daemon\0\x02\0\0\0"), Err(WireError::Version(2)));
        assert_eq!(check_greeting(b"GET / HTTP/1.1\r\nHost"), Err(WireError::Magic));
    }
}
