//! A web server as an origin.
//!
//! Scattered damage costs a request for each block, so requests carry no header that they can do
//! without. A reply is used if it holds the bytes that were asked for, whatever else it holds.

use std::error::Error;
use std::ops::Range;
use std::time::{Duration, SystemTime};
use std::{fmt, io, iter};

use reqwest::header::{CONTENT_ENCODING, CONTENT_RANGE, HeaderName, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};

use super::{FetchError, OriginError, OriginOptions, Part, SILENCE, tls};

const IDLE_CONNECTIONS: usize = 16;
const IDLE_TIME: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// Beyond this, memory is taken only as bytes arrive.
const MAX_RESERVE: u64 = 4 << 20;

pub(super) struct Http {
    base: Url,
    pooled: Client,
    /// Opens a connection for each request.
    unpooled: Client,
}

impl Http {
    pub fn new(base: Url, options: &OriginOptions) -> Result<Self, OriginError> {
        let tls = tls::client_config(&options.ca_certs)?;
        let client = |idle_connections| {
            let builder = Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .connect_timeout(SILENCE)
                .read_timeout(SILENCE)
                .pool_idle_timeout(IDLE_TIME)
                .pool_max_idle_per_host(idle_connections)
                .redirect(redirect::Policy::limited(MAX_REDIRECTS))
                .referer(false);
            // To a proxy, loopback would mean its own.
            let builder = if is_loopback(&base) { builder.no_proxy() } else { builder };
            builder.build().map_err(|error| OriginError::Client(root_cause(&error)))
        };
        Ok(Self { pooled: client(IDLE_CONNECTIONS)?, unpooled: client(0)?, base })
    }

    pub async fn read(&self, path: &str, part: Part) -> Result<Vec<u8>, FetchError> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path().trim_end_matches('/')));
        match part {
            Part::Whole { limit } => self.read_whole(&url, limit).await,
            Part::Range(range) => self.read_range(&url, range).await,
        }
    }

    async fn read_whole(&self, url: &Url, limit: u64) -> Result<Vec<u8>, FetchError> {
        let mut reply = self.get(url, None).await?;
        if reply.status() != StatusCode::OK {
            return Err(refusal(&reply));
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(failure)? {
            if (bytes.len() + chunk.len()) as u64 > limit {
                return Err(FetchError::too_large(limit));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    async fn read_range(&self, url: &Url, range: Range<u64>) -> Result<Vec<u8>, FetchError> {
        let mut bytes = Vec::with_capacity((range.end - range.start).min(MAX_RESERVE) as usize);
        let mut wanted = range;
        // More than one round only for a server that caps the length of a range.
        while !wanted.is_empty() {
            let reply = self.get(url, Some(&wanted)).await?;
            let (sent, size) = extent(&reply)?;
            if !sent.contains(&wanted.start) {
                return Err(FetchError::lacks("the reply holds another range than was asked for"));
            }
            let keep = wanted.start - sent.start..wanted.end.min(sent.end) - sent.start;
            let whole_file = reply.status() == StatusCode::OK;
            let complete = append(reply, keep, &mut bytes).await?;
            match (complete, whole_file) {
                (false, false) => return Err(FetchError::away("the reply was cut short")),
                (false, true) if bytes.is_empty() => {
                    return Err(FetchError::lacks("it is cut short"));
                }
                _ => wanted = sent.end..wanted.end.min(size.unwrap_or(sent.end)),
            }
        }
        Ok(bytes)
    }

    async fn get(&self, url: &Url, range: Option<&Range<u64>>) -> Result<Response, FetchError> {
        let send = |client: &Client| {
            let request = client.get(url.clone());
            match range {
                Some(range) => {
                    request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1))
                }
                None => request,
            }
            .send()
        };
        let reply = match send(&self.pooled).await {
            // A server may close an idle connection just as it is reused, and its neighbours too.
            Err(error) if error.is_request() && !error.is_connect() && !error.is_timeout() => {
                send(&self.unpooled).await
            }
            reply => reply,
        }
        .map_err(failure)?;
        match header(&reply, CONTENT_ENCODING) {
            Some(coding) if reply.status().is_success() && coding != "identity" => {
                let why = format!("the server compressed it ({coding:.20}); turn that off");
                Err(FetchError::lacks(why))
            }
            _ => Ok(reply),
        }
    }
}

impl fmt::Display for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.base.origin().ascii_serialization();
        write!(f, "{server}{}", self.base.path().trim_end_matches('/'))
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

fn header(reply: &Response, name: HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}

/// Which bytes of the file a reply says that it holds, and the file's size.
fn extent(reply: &Response) -> Result<(Range<u64>, Option<u64>), FetchError> {
    let content_range = || {
        let (range, size) =
            header(reply, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()))
    };
    match reply.status() {
        StatusCode::OK => Ok((0..u64::MAX, None)),
        StatusCode::PARTIAL_CONTENT => content_range()
            .ok_or_else(|| FetchError::lacks("the reply has no usable Content-Range")),
        _ => Err(refusal(reply)),
    }
}

/// Appends the part `keep` of the body. Returns whether the body held all of it.
async fn append(
    mut reply: Response,
    keep: Range<u64>,
    bytes: &mut Vec<u8>,
) -> Result<bool, FetchError> {
    let mut position = 0;
    while position < keep.end {
        let Some(chunk) = reply.chunk().await.map_err(failure)? else { return Ok(false) };
        let within = |at: u64| at.saturating_sub(position).min(chunk.len() as u64) as usize;
        bytes.extend_from_slice(&chunk[within(keep.start)..within(keep.end)]);
        position += chunk.len() as u64;
    }
    if reply.status() == StatusCode::PARTIAL_CONTENT {
        // The connection is reused only once the end of a chunked body has been read.
        let _ = reply.chunk().await;
    }
    Ok(true)
}

fn refusal(reply: &Response) -> FetchError {
    let status = reply.status();
    match status.as_u16() {
        408 | 429 | 500.. => FetchError::Away {
            reason: format!("HTTP {status}"),
            retry_after: header(reply, RETRY_AFTER).and_then(retry_after),
        },
        404 => FetchError::lacks("not found (HTTP 404)"),
        416 => FetchError::lacks("it is cut short (HTTP 416)"),
        _ => FetchError::lacks(format!("HTTP {status}")),
    }
}

fn retry_after(text: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    let seconds = text.parse().map(Duration::from_secs).ok();
    let wait = seconds.or_else(|| httpdate::parse_http_date(text).ok().map(until))?;
    Some(wait.min(MAX_RETRY_AFTER))
}

fn failure(error: reqwest::Error) -> FetchError {
    let error = error.without_url();
    if let Some(tls) = causes(&error).find_map(|cause| cause.downcast_ref()) {
        FetchError::lacks(tls::explain(tls))
    } else if error.is_timeout() {
        FetchError::away(format!("no answer for {} s", SILENCE.as_secs()))
    } else if error.is_connect() {
        FetchError::away(format!("cannot connect: {}", root_cause(&error)))
    } else if error.is_redirect() || error.is_builder() {
        FetchError::lacks(format!("cannot follow a redirect: {}", root_cause(&error)))
    } else if causes(&error).any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse)) {
        FetchError::lacks(format!("the reply is not HTTP: {}", root_cause(&error)))
    } else {
        FetchError::away(format!("the connection was cut: {}", root_cause(&error)))
    }
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(Some(error as &(dyn Error + 'static)), |&cause| {
        // The source of an `io::Error` skips the error that it wraps.
        match cause.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => cause.source(),
        }
    })
}

fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
