//! Reads a response's body within limits, and turns an error status into an error.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::header::{AsHeaderName, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use tokio::time::timeout;

use super::failure;
use super::timeouts::{READ_TIMEOUT, timed_out};
use crate::FetchError;

const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
const MAX_EXPLANATION: u64 = 16 << 10;
const EXPLANATION_TIME: Duration = Duration::from_millis(500);

/// A reply that is not a success.
pub(crate) struct ErrorResponse {
    pub status: StatusCode,
    /// The one word of the body that is kept: S3's or a registry's code for the error.
    pub code: Option<String>,
    retry_after: Option<Duration>,
}

impl ErrorResponse {
    pub async fn read(reply: Response) -> Self {
        let status = reply.status();
        let retry_after = header(&reply, RETRY_AFTER).and_then(retry_after);
        let text = timeout(EXPLANATION_TIME, body(reply, MAX_EXPLANATION)).await;
        let code = text.ok().and_then(Result::ok).and_then(|text| code(&text));
        Self { status, code, retry_after }
    }

    pub fn is(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }

    /// `advice` is for the case that access was denied.
    pub fn advise(self, advice: &str) -> FetchError {
        let code = self.code.as_ref().map(|code| format!(" ({code})")).unwrap_or_default();
        let reason = format!("HTTP {}{code}", self.status);
        match self.status.as_u16() {
            501 => FetchError::lacks(reason),
            408 | 429 | 500.. => FetchError::Unreachable { reason, retry_after: self.retry_after },
            // Whatever wrote the keys may be about to replace them.
            _ if self.is("ExpiredToken") => FetchError::away(format!("{reason}; renew the keys")),
            _ if self.is("RequestTimeout") => FetchError::away(reason),
            401 | 403 => FetchError::lacks(format!("{reason}; {advice}")),
            404 => FetchError::lacks(format!("not found (HTTP 404){code}")),
            407 => FetchError::lacks(format!("{reason}; put the login in the proxy's variable")),
            416 => FetchError::lacks("it is cut short (HTTP 416)"),
            _ => FetchError::lacks(reason),
        }
    }
}

/// A successful reply, or `None` for a 404. `advice` is for the case that access was denied.
pub(crate) async fn found(reply: Response, advice: &str) -> Result<Option<Response>, FetchError> {
    if reply.status().is_success() {
        return Ok(Some(reply));
    }
    match ErrorResponse::read(reply).await {
        ErrorResponse { status: StatusCode::NOT_FOUND, .. } => Ok(None),
        refusal => Err(refusal.advise(advice)),
    }
}

pub(crate) async fn success(reply: Response) -> Result<Response, FetchError> {
    if reply.status().is_success() {
        return Ok(reply);
    }
    Err(ErrorResponse::read(reply).await.advise("check the credentials"))
}

fn code(text: &[u8]) -> Option<String> {
    let text = str::from_utf8(text).ok()?;
    let (_, rest) = text.split_once("<Code>").or_else(|| text.split_once("\"code\":"))?;
    let (word, _) = rest.trim_start_matches([' ', '"']).split_once(['<', '"'])?;
    let is_word = word.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    (is_word && (1..=40).contains(&word.len())).then(|| word.to_owned())
}

fn retry_after(text: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    let seconds = text.parse().map(Duration::from_secs).ok();
    let wait = seconds.or_else(|| httpdate::parse_http_date(text).ok().map(until))?;
    Some(wait.min(MAX_RETRY_AFTER))
}

/// The next piece of a reply's body.
pub(crate) async fn chunk(reply: &mut Response) -> Result<Option<Bytes>, FetchError> {
    let chunk = timeout(READ_TIMEOUT, reply.chunk()).await.map_err(|_| timed_out(READ_TIMEOUT))?;
    chunk.map_err(failure::classify)
}

/// The whole body, which is refused if it has more than `limit` bytes.
pub(crate) async fn body(mut reply: Response, limit: u64) -> Result<Vec<u8>, FetchError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunk(&mut reply).await? {
        if (bytes.len() + chunk.len()) as u64 > limit {
            return Err(FetchError::too_large(limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

pub(crate) fn header(reply: &Response, name: impl AsHeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}
