//! Tells compression by its magic, never by a name or a media type, and undoes it.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;
use lz4_flex::frame::FrameDecoder;

use crate::files::head;

/// A stream says how much memory it needs. It gets up to 2^30 bytes.
const MAX_WINDOW_LOG: u32 = 30;
const BUFFER_SIZE: usize = 128 << 10;
const MAGIC_BYTES: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Lz4,
}

impl Compression {
    /// That of the data that starts with `head`.
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            // The second is a skippable frame, which pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // A block follows, or the end of an empty stream.
            [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..]
                if rest.starts_with(b"1AY&SY") || rest.starts_with(b"\x17rE8P\x90") =>
            {
                Some(Self::Bzip2)
            }
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4),
            _ => None,
        }
    }
}

/// Data that is not compressed passes through. Streams that follow one another count as one, and
/// zeros may follow each. Anything else after a stream is an error, as is one that is cut short.
pub(crate) fn decompress<'a>(data: impl Read + 'a) -> io::Result<Decoder<'a>> {
    let input = peek(BufReader::with_capacity(BUFFER_SIZE, Box::new(data)))?;
    let compression = Compression::of(input.get_ref().0.get_ref());
    let stream = Some(Stream::new(compression, input)?);
    Ok(Decoder { compression, stream, allows_trailer: false, has_trailer: false })
}

pub(crate) struct Decoder<'a> {
    compression: Option<Compression>,
    /// `None` after the last.
    stream: Option<Stream<'a>>,
    allows_trailer: bool,
    has_trailer: bool,
}

impl Decoder<'_> {
    /// Ends at other bytes after a gzip or a bzip2 stream, as those programs do.
    pub fn allowing_trailer(self) -> Self {
        let allows_trailer =
            matches!(self.compression, Some(Compression::Gzip | Compression::Bzip2));
        Self { allows_trailer, ..self }
    }

    /// Whether it has ended at such bytes.
    pub fn has_trailer(&self) -> bool {
        self.has_trailer
    }

    fn next_stream(&mut self) -> io::Result<()> {
        let Some(stream) = self.stream.take() else { return Ok(()) };
        let (_, mut rest) = stream.into_input().into_inner();
        loop {
            let buffered = rest.fill_buf()?;
            match buffered.iter().take_while(|&&byte| byte == 0).count() {
                _ if buffered.is_empty() => return Ok(()),
                0 => break,
                zeros => rest.consume(zeros),
            }
        }
        let input = peek(rest)?;
        let magic = input.get_ref().0.get_ref();
        if Compression::of(magic) == self.compression {
            self.stream = Some(Stream::new(self.compression, input)?);
        } else if self.allows_trailer && Compression::of(magic).is_none() {
            self.has_trailer = true;
        } else {
            return Err(io::Error::other("other data follows the compressed data"));
        }
        Ok(())
    }
}

impl Read for Decoder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(stream) = &mut self.stream {
            match stream.reader().read(buffer)? {
                0 if !buffer.is_empty() => self.next_stream()?,
                count => return Ok(count),
            }
        }
        Ok(0)
    }
}

type Buffered<'a> = BufReader<Box<dyn Read + 'a>>;
/// The bytes that were looked at, and the rest.
type Input<'a> = Chain<Cursor<Vec<u8>>, Buffered<'a>>;

fn peek(mut data: Buffered<'_>) -> io::Result<Input<'_>> {
    // No more than its magic is taken, since a stream may be short.
    let mut magic = head(&mut data, 4)?;
    if magic.starts_with(b"BZh") || magic.starts_with(b"\xfd7zX") {
        magic.extend(head(&mut data, MAGIC_BYTES - 4)?);
    }
    Ok(Cursor::new(magic).chain(data))
}

/// Each reads one stream, and not a byte beyond it.
enum Stream<'a> {
    Plain(Input<'a>),
    Gzip(Box<GzDecoder<Input<'a>>>),
    Zstd(zstd::Decoder<'static, Input<'a>>),
    Xz(XzDecoder<Input<'a>>),
    Bzip2(BzDecoder<Input<'a>>),
    Lz4(Box<FrameDecoder<Endless<Input<'a>>>>),
}

impl<'a> Stream<'a> {
    fn new(compression: Option<Compression>, input: Input<'a>) -> io::Result<Self> {
        Ok(match compression {
            None => Self::Plain(input),
            Some(Compression::Gzip) => Self::Gzip(GzDecoder::new(input).into()),
            Some(Compression::Zstd) => {
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Self::Zstd(decoder)
            }
            Some(Compression::Xz) => {
                let stream = liblzma::stream::Stream::new_stream_decoder(1 << MAX_WINDOW_LOG, 0)?;
                Self::Xz(XzDecoder::new_stream(input, stream))
            }
            Some(Compression::Bzip2) => Self::Bzip2(BzDecoder::new(input)),
            Some(Compression::Lz4) => Self::Lz4(FrameDecoder::new(Endless(input)).into()),
        })
    }

    fn reader(&mut self) -> &mut dyn Read {
        match self {
            Self::Plain(input) => input,
            Self::Gzip(decoder) => decoder,
            Self::Zstd(decoder) => decoder,
            Self::Xz(decoder) => decoder,
            Self::Bzip2(decoder) => decoder,
            Self::Lz4(decoder) => decoder,
        }
    }

    fn into_input(self) -> Input<'a> {
        match self {
            Self::Plain(input) => input,
            Self::Gzip(decoder) => decoder.into_inner(),
            Self::Zstd(decoder) => decoder.finish(),
            Self::Xz(decoder) => decoder.into_inner(),
            Self::Bzip2(decoder) => decoder.into_inner(),
            Self::Lz4(decoder) => decoder.into_inner().0,
        }
    }
}

/// Fails at the end of its input, which `lz4_flex` would take for the end of the frame.
struct Endless<R>(R);

impl<R: Read> Read for Endless<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("it is cut short")),
            count => Ok(count),
        }
    }
}
