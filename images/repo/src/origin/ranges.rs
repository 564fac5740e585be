//! Reads a range from a server that may get ranges wrong.
//!
//! The caller verifies every byte, so a reply is passed on whenever it may hold what was asked for,
//! whatever its headers say. Each kind of quirk is logged once for an origin. A reply that cannot
//! hold it fails, with what was wrong.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE};
use reqwest::{Response, StatusCode};

use super::sink::{ResponseChunk, Sink, appending_to};
use super::spool::{SpoolStore, Spools};
use crate::backend::{Server, compression};
use crate::{FetchError, net};

/// A whole file this small is cheaper to fetch again than to keep. Error pages are among them.
const MIN_SPOOLED: u64 = 64 << 10;
/// How long the first request to an origin holds back the others, to learn whether it honours ranges.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
/// Room for the headers inside a multipart body.
const MAX_PART_HEAD: u64 = 1024;

const IGNORES_RANGES: &str = "it ignores ranges, so whole packs are downloaded";

#[derive(Default)]
pub(super) struct RangeReader {
    /// Whether the last reply was a range.
    honoured: AtomicBool,
    quirks: Mutex<HashSet<&'static str>>,
    spools: Spools,
}

/// What the body of a reply is taken to be.
enum BodyKind {
    /// These bytes of a file of this size.
    Range(Range<u64>, Option<u64>),
    WholeFile,
    Multipart,
}

impl RangeReader {
    pub fn spool_in(&self, store: Arc<dyn SpoolStore>) {
        self.spools.store.get_or_init(|| store);
    }

    pub async fn read(
        &self,
        server: &Server,
        path: &str,
        range: Range<u64>,
        sink: Sink<'_>,
    ) -> Result<(), FetchError> {
        // Until ranges are known to work, requests for one pack take turns, so that one of them
        // can start a download for all.
        let mut turn = None;
        if !self.honoured.load(Relaxed) {
            let ignores = self.quirks.lock().contains(IGNORES_RANGES);
            let timeout = if ignores { net::READ_TIMEOUT } else { PROBE_TIMEOUT };
            turn = tokio::time::timeout(timeout, self.spools.turn(path)).await.ok();
            turn.take_if(|_| self.honoured.load(Relaxed));
        }
        if let Some(spool) = self.spools.find(path) {
            drop(turn);
            return spool.read(range, sink).await;
        }

        let mut is_empty = true;
        let sink: Sink = &mut |arrival| {
            is_empty &= !matches!(arrival, ResponseChunk::Bytes([_, ..]));
            sink(arrival);
        };
        let mut wanted = range;
        // More than one round only for a server that caps the length of a range.
        while !wanted.is_empty() {
            let reply = server.get(path, Some(&wanted)).await?;
            let mut reply = reply.ok_or_else(|| FetchError::lacks("not found (HTTP 404)"))?;
            let content = self.interpret(server, &reply, &wanted)?;
            let is_whole = matches!(content, BodyKind::WholeFile);
            self.honoured.store(!is_whole, Relaxed);
            let is_large = |size| size > MIN_SPOOLED && size > wanted.start;
            if is_whole && reply.content_length().is_none_or(is_large) {
                self.note(server, IGNORES_RANGES);
                match self.spools.adopt(path, reply).await {
                    Ok(spool) => {
                        drop(turn);
                        spool.read(wanted, sink).await?;
                        break;
                    }
                    Err(no_room) => reply = *no_room,
                }
                self.note(server, "there is no room to keep the packs that it sends");
            }
            turn = None;
            match content {
                BodyKind::Range(sent, size) => {
                    let keep = wanted.start - sent.start..wanted.end.min(sent.end) - sent.start;
                    if !pass_on(&mut reply, keep, sink).await? {
                        return Err(FetchError::away("the reply was cut short"));
                    }
                    if sent.end <= wanted.end {
                        // The connection is reused only once the end of a chunked body is read.
                        let _ = tokio::time::timeout(PROBE_TIMEOUT, reply.chunk()).await;
                    }
                    wanted = sent.end..wanted.end.min(size.unwrap_or(sent.end));
                    continue;
                }
                BodyKind::WholeFile => drop(pass_on(&mut reply, wanted, sink).await?),
                BodyKind::Multipart => {
                    sink(ResponseChunk::Bytes(&first_part(reply, &wanted).await?))
                }
            }
            break;
        }
        if is_empty { Err(FetchError::lacks("it is cut short")) } else { Ok(()) }
    }

    fn interpret(
        &self,
        server: &Server,
        reply: &Response,
        wanted: &Range<u64>,
    ) -> Result<BodyKind, FetchError> {
        let length = reply.content_length();
        let fits = length == Some(wanted.end - wanted.start);
        let is_excess = |sent: &Range<u64>| sent.start < wanted.start || sent.end > wanted.end;
        let as_asked = |quirk| {
            self.note(server, quirk);
            Ok(BodyKind::Range(wanted.clone(), None))
        };
        if let Some(complaint) = compression(reply) {
            if !fits {
                return Err(FetchError::lacks(complaint));
            }
            self.note(server, "it says that packs are compressed");
        }
        let kind = net::header(reply, CONTENT_TYPE).unwrap_or_default();
        match (reply.status(), content_range(reply)) {
            (_, Some((sent, _))) if fits && sent != *wanted && sent.start != wanted.start => {
                as_asked("its Content-Range names another range than was asked for")
            }
            (_, Some((sent, size)))
                if sent.start == 0 && Some(sent.end) == size && is_excess(&sent) =>
            {
                Ok(BodyKind::WholeFile)
            }
            (_, Some((sent, size))) if sent.contains(&wanted.start) => {
                Ok(BodyKind::Range(if fits { wanted.clone() } else { sent }, size))
            }
            (_, Some((sent, _))) => Err(FetchError::lacks(format!(
                "the reply holds another range ({sent:?}) than was asked for ({wanted:?})"
            ))),
            (StatusCode::OK, None) if fits && wanted.start > 0 => {
                as_asked("it answers a range with status 200")
            }
            (StatusCode::OK, None) => Ok(BodyKind::WholeFile),
            (StatusCode::PARTIAL_CONTENT, None) if kind.starts_with("multipart/byteranges") => {
                self.note(server, "it answers one range with a multipart body");
                Ok(BodyKind::Multipart)
            }
            (StatusCode::PARTIAL_CONTENT, None) if fits || length.is_none() => {
                as_asked("its replies have no usable Content-Range")
            }
            (StatusCode::PARTIAL_CONTENT, None) => Err(FetchError::lacks(
                "the reply has no usable Content-Range, and the wrong length",
            )),
            (status, None) => Err(FetchError::lacks(format!("HTTP {status}"))),
        }
    }

    fn note(&self, server: &Server, quirk: &'static str) {
        if self.quirks.lock().insert(quirk) {
            tracing::warn!("origin {server}: {quirk}");
        }
    }
}

/// Which bytes of the file a reply says that it holds, and the file's size.
fn content_range(reply: &Response) -> Option<(Range<u64>, Option<u64>)> {
    let (range, size) =
        net::header(reply, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()))
}

/// Passes on the part `keep` of the body. Returns whether the body held all of it.
async fn pass_on(
    reply: &mut Response,
    keep: Range<u64>,
    sink: Sink<'_>,
) -> Result<bool, FetchError> {
    let mut position = 0;
    while position < keep.end {
        let Some(chunk) = net::chunk(reply).await? else { return Ok(false) };
        let within = |at: u64| at.saturating_sub(position).min(chunk.len() as u64) as usize;
        sink(ResponseChunk::Skipped(within(keep.start) as u64));
        sink(ResponseChunk::Bytes(&chunk[within(keep.start)..within(keep.end)]));
        position += chunk.len() as u64;
    }
    Ok(true)
}

async fn first_part(mut reply: Response, wanted: &Range<u64>) -> Result<Vec<u8>, FetchError> {
    let length = wanted.end - wanted.start;
    let mut body = Vec::new();
    let keep = 0..length.saturating_add(MAX_PART_HEAD);
    pass_on(&mut reply, keep, &mut appending_to(&mut body)).await?;
    let head = body.windows(4).position(|window| window == b"\r\n\r\n");
    body.drain(..head.ok_or_else(|| FetchError::lacks("the multipart reply has no part"))? + 4);
    body.truncate(length as usize);
    Ok(body)
}
