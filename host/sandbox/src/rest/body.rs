//! The bodies of requests and responses, for handlers that block.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

const QUEUED_CHUNKS: usize = 4;

pub struct BodyReader {
    body: Incoming,
    chunk: Bytes,
    runtime: Handle,
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self { body, chunk: Bytes::new(), runtime: Handle::current() }
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(frame) = self.runtime.block_on(self.body.frame()) else { return Ok(0) };
            self.chunk = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

/// What a [`BodyWriter`] writes.
pub struct StreamedBody {
    chunks: mpsc::Receiver<io::Result<Bytes>>,
    /// Called when the client has gone, or has it all.
    pub on_drop: Option<Box<dyn FnOnce() + Send + Sync>>,
}

pub struct BodyWriter(mpsc::Sender<io::Result<Bytes>>);

pub fn streamed() -> (BodyWriter, StreamedBody) {
    let (sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
    (BodyWriter(sender), StreamedBody { chunks, on_drop: None })
}

impl Body for StreamedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.chunks.poll_recv(context).map(|chunk| chunk.map(|chunk| chunk.map(Frame::data)))
    }
}

impl Drop for StreamedBody {
    fn drop(&mut self) {
        self.on_drop.take().into_iter().for_each(|call| call());
    }
}

impl BodyWriter {
    pub fn has_reader(&self) -> bool {
        !self.0.is_closed()
    }

    /// An error breaks the connection, so that the client takes nothing incomplete for whole.
    pub fn finish<T>(self, result: io::Result<T>) {
        let _ = result.map_err(|why| self.0.blocking_send(Err(why)).is_ok());
    }
}

impl Write for &BodyWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(data)));
        sent.map(|()| data.len()).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
