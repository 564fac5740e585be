//! Tells compression by its magic, never by a name or a media type, and undoes it.

use std::io::{self, BufReader, Read};

use liblzma::stream::{CONCATENATED, Stream};

/// A stream says how much memory it needs. It gets up to 2^30 bytes.
const MAX_WINDOW_LOG: u32 = 30;
const BUFFER_SIZE: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    /// That of the data that starts with `head`.
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            // The second is a skippable frame, which pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }

    /// The program that undoes it with `-dc`.
    pub fn program(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
        }
    }
}

/// Data that is not compressed passes through. Streams that follow one another count as one, and
/// one that is cut short is an error.
pub(crate) fn decompress<'a>(mut data: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let head = crate::files::head(&mut data, 6)?;
    let compression = Compression::of(&head);
    let data = BufReader::with_capacity(BUFFER_SIZE, io::Cursor::new(head).chain(data));
    Ok(match compression {
        None => Box::new(data),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(data)),
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(data)?;
            decoder.window_log_max(MAX_WINDOW_LOG)?;
            Box::new(decoder)
        }
        Some(Compression::Xz) => {
            let stream = Stream::new_stream_decoder(1 << MAX_WINDOW_LOG, CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(data, stream))
        }
    })
}
