//! A request's body. A pack is streamed from its file, so an upload takes little memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use rekindle_format::{Digest, Pack};

use super::timeouts::{READ_TIMEOUT, UPLOAD_TIMEOUT};

const PIECE: u64 = 256 << 10;

#[derive(Clone, derive_more::From)]
pub(crate) enum Payload {
    Bytes(Bytes),
    Pack(Pack, Arc<File>),
}

impl Payload {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Pack(pack, _) => pack.size,
        }
    }

    pub fn sha256(&self) -> Digest {
        match self {
            Self::Bytes(bytes) => Digest::of(bytes),
            Self::Pack(pack, _) => pack.sha256,
        }
    }

    pub(super) fn read_timeout(&self) -> Duration {
        if matches!(self, Self::Pack(..)) { UPLOAD_TIMEOUT } else { READ_TIMEOUT }
    }

    pub(super) fn open(&self, sent: &Arc<AtomicU64>) -> reqwest::Body {
        match self {
            Self::Bytes(bytes) => bytes.clone().into(),
            Self::Pack(Pack { size, .. }, file) => {
                reqwest::Body::wrap(Upload { file: file.clone(), size: *size, sent: sent.clone() })
            }
        }
    }
}

struct Upload {
    file: Arc<File>,
    size: u64,
    /// How much of it the connection has taken.
    sent: Arc<AtomicU64>,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    /// Blocks briefly, on a runtime that serves one publisher alone.
    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let offset = self.sent.load(Relaxed);
        let mut piece = vec![0; PIECE.min(self.size - offset) as usize];
        self.sent.fetch_add(piece.len() as u64, Relaxed);
        let read = (!piece.is_empty()).then(|| self.file.read_exact_at(&mut piece, offset));
        Poll::Ready(read.map(|read| read.map(|()| Frame::data(piece.into()))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.size - self.sent.load(Relaxed))
    }
}
