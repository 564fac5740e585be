//! Streams part of a file, a piece at a time, and only as fast as the client takes it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::task::{JoinHandle, spawn_blocking};

const PIECE_SIZE: u64 = 128 << 10;

/// The default is an empty body.
#[derive(Default)]
pub(crate) struct FileBody {
    piece: Option<Bytes>,
    /// What follows `piece`, unless it is being read.
    rest: Option<(File, Range<u64>)>,
    reading: Option<JoinHandle<io::Result<Self>>>,
}

impl FileBody {
    /// Blocks to read the first piece, so that a short reply leaves in one packet with its head.
    pub fn read(file: File, range: Range<u64>) -> io::Result<Self> {
        let rest = range.end.min(range.start + PIECE_SIZE)..range.end;
        let mut piece = vec![0; (rest.start - range.start) as usize];
        file.read_exact_at(&mut piece, range.start)?;
        Ok(Self {
            piece: (!piece.is_empty()).then(|| piece.into()),
            rest: (!rest.is_empty()).then_some((file, rest)),
            reading: None,
        })
    }
}

impl Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.piece.is_none()
            && let Some((file, range)) = self.rest.take()
        {
            self.reading = Some(spawn_blocking(move || Self::read(file, range)));
        }
        if let Some(reading) = &mut self.reading {
            let read = ready!(Pin::new(reading).poll(context));
            self.reading = None;
            // An error cuts the connection, which is how a client learns that the reply is short.
            *self = read??;
        }
        Poll::Ready(self.piece.take().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.piece.is_none() && self.rest.is_none() && self.reading.is_none()
    }
}
