//! The channel between the host and the agent: one vsock stream for each call, so that none holds up
//! another.
//!
//! A stream carries frames: a [`Kind`] in one byte, a length in four, and that many bytes. Whoever
//! connects speaks first, the host with a [`Request`] and the guest with a [`Greeting`].

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const HOST_CID: u32 = 2;
/// The same on both sides. It spells "rk", to keep clear of the ports that programs choose.
pub const PORT: u32 = 0x726b_0001;
pub const HEADER_BYTES: usize = 5;
/// Enough for any command line that Linux runs.
pub const MAX_FRAME_BYTES: usize = 4 << 20;
/// How much data to move at once.
pub const CHUNK_BYTES: usize = 128 << 10;

/// Exit statuses, as Docker has them.
pub const SETUP_FAILED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// JSON.
    Message,
    /// From the host. An empty one ends the input.
    Input,
    /// From the guest. An empty one ends an archive.
    Output,
    Errors,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessSpec {
    /// The program, and its arguments.
    pub arguments: Vec<String>,
    /// Each is `NAME=VALUE`. Of two with one name, the later counts.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, by name or number. By default the main program's, or root.
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub terminal: Option<Terminal>,
    /// Without input or a terminal, it reads `/dev/null`.
    pub has_input: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Terminal {
    /// The serial port.
    Console,
    Pseudo(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl Default for WindowSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub secret: String,
    pub call: Call,
}

/// Each gets [`Reply::Started`] unless it is refused, and ends with [`Reply::Ended`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Ping,
    /// If the stream breaks, the process's group gets SIGHUP.
    Exec(ProcessSpec),
    /// With no `process`, for the main program.
    Signal {
        process: Option<i32>,
        signal: i32,
    },
    Resize {
        process: Option<i32>,
        size: WindowSize,
    },
    /// Sets the wall clock, which stands still in a snapshot.
    SetClock {
        since_1970: Duration,
    },
    /// The output is a tar archive.
    Pack {
        path: String,
        follows_link: bool,
    },
    /// The input is a tar archive. See [`crate::unpack::unpack`].
    Unpack {
        path: String,
        top: Option<Vec<u8>>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub secret: String,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// The stream goes on like that of a [`Call::Exec`], for the main program.
    Program,
    /// It goes on in 9P. The IDs are the main program's.
    Share { number: usize, uid: u32, gid: u32 },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Started { process: Option<i32> },
    Ended(Ended),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    /// A process's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Why it did not start, or why a call failed.
    pub error: Option<Line>,
}

impl Ended {
    pub fn failure(status: u8, why: impl Display) -> Self {
        Self { status, error: Some(why.to_string().into()) }
    }
}

/// Text that is short and harmless on a terminal, whatever a guest has sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Line(String);

impl From<String> for Line {
    fn from(text: String) -> Self {
        Self(text[..text.floor_char_boundary(1000)].replace(char::is_control, " "))
    }
}

impl Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// One write, if the stream has room for it.
pub fn write_frame(mut to: impl Write, kind: Kind, data: &[u8]) -> io::Result<()> {
    check_length(data.len())?;
    let mut header = [kind as u8; HEADER_BYTES];
    header[1..].copy_from_slice(&(data.len() as u32).to_le_bytes());
    let mut parts = &mut [IoSlice::new(&header), IoSlice::new(data)][..];
    while !parts.is_empty() {
        match to.write_vectored(parts) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(count) => IoSlice::advance_slices(&mut parts, count),
            Err(why) if why.kind() == ErrorKind::Interrupted => {}
            Err(why) => return Err(why),
        }
    }
    Ok(())
}

fn check_length(length: usize) -> io::Result<()> {
    match length <= MAX_FRAME_BYTES {
        true => Ok(()),
        false => Err(invalid("a message is longer than 4 MiB")),
    }
}

fn invalid(why: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, Line::from(why.to_string()).0)
}

fn read_header(mut from: impl Read) -> io::Result<(Kind, usize)> {
    let mut header = [0; HEADER_BYTES];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let kinds = [Kind::Message, Kind::Input, Kind::Output, Kind::Errors];
    let kind =
        kinds.get(usize::from(kind)).ok_or_else(|| invalid("a frame is of no known kind"))?;
    let length = u32::from_le_bytes(length) as usize;
    check_length(length).map(|()| (*kind, length))
}

/// Replaces the content of `data`.
pub fn read_frame(mut from: impl Read, data: &mut Vec<u8>) -> io::Result<Kind> {
    let (kind, length) = read_header(&mut from)?;
    data.resize(length, 0);
    from.read_exact(data).map(|()| kind)
}

pub fn send(to: impl Write, message: &impl Serialize) -> io::Result<()> {
    write_frame(to, Kind::Message, &serde_json::to_vec(message)?)
}

pub fn parse<T: DeserializeOwned>(message: &[u8]) -> io::Result<T> {
    serde_json::from_slice(message).map_err(invalid)
}

pub fn receive<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    let mut data = Vec::new();
    match read_frame(from, &mut data)? {
        Kind::Message => parse(&data),
        _ => Err(invalid("data came in place of a message")),
    }
}

/// Takes as long wherever the two differ.
pub fn is_same_secret(one: &str, other: &str) -> bool {
    let difference = one.bytes().zip(other.bytes()).fold(0, |all, (one, other)| all | one ^ other);
    one.len() == other.len() && std::hint::black_box(difference) == 0
}

/// Makes a frame of each write.
pub struct DataWriter<W> {
    pub to: W,
    pub kind: Kind,
}

impl<W: Write> DataWriter<W> {
    pub fn finish(self) -> io::Result<()> {
        write_frame(self.to, self.kind, &[])
    }
}

impl<W: Write> Write for DataWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(CHUNK_BYTES)];
        if !data.is_empty() {
            write_frame(&mut self.to, self.kind, data)?;
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads what a [`DataWriter`] wrote. It ends only where that one was finished: a stream that breaks,
/// or a message in place of data, is an error.
pub struct DataReader<R> {
    from: R,
    /// Of the current frame. `None` at the end.
    left: Option<usize>,
}

impl<R: Read> DataReader<R> {
    pub fn new(from: R) -> Self {
        Self { from, left: Some(0) }
    }

    fn next_frame(&mut self) -> io::Result<Option<usize>> {
        let (kind, length) = read_header(&mut self.from)?;
        if kind != Kind::Message {
            return Ok(Some(length).filter(|length| *length > 0));
        }
        let mut message = vec![0; length];
        self.from.read_exact(&mut message)?;
        match parse(&message)? {
            Reply::Ended(Ended { error: Some(why), .. }) => Err(io::Error::other(why.0)),
            _ => Err(invalid("the data is cut short")),
        }
    }
}

impl<R: Read> Read for DataReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            self.left = self.next_frame()?;
        }
        let Some(left) = self.left.as_mut().filter(|_| !buffer.is_empty()) else { return Ok(0) };
        let room = buffer.len().min(*left);
        let count = self.from.read(&mut buffer[..room])?;
        *left -= count;
        if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_ends_only_where_it_was_finished() {
        let data = vec![7; CHUNK_BYTES + 3];
        let mut wire = Vec::new();
        let mut writer = DataWriter { to: &mut wire, kind: Kind::Output };
        writer.write_all(&data).and_then(|()| writer.finish()).unwrap();
        let read = |wire: &[u8]| {
            let mut back = Vec::new();
            DataReader::new(wire).read_to_end(&mut back).map(|_| back)
        };
        assert_eq!(read(&wire).unwrap(), data);
        for cut in [0, 3, 100, wire.len() - HEADER_BYTES] {
            assert_eq!(read(&wire[..cut]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
        wire.truncate(wire.len() - HEADER_BYTES);
        send(&mut wire, &serde_json::json!({"Ended": {"status": 1, "error": "a\x1b[2J"}})).unwrap();
        assert_eq!(read(&wire).unwrap_err().to_string(), "a [2J");
    }

    #[test]
    fn a_huge_frame_is_refused_before_it_is_read() {
        let mut data = Vec::new();
        let why = read_frame(&[2, 255, 255, 255, 255][..], &mut data).unwrap_err();
        assert!(why.to_string().contains("4 MiB") && data.capacity() == 0);
    }
}
