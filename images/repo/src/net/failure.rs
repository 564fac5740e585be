//! Names what went wrong with an exchange, and decides whether waiting may help.

use std::error::Error;
use std::time::{Duration, SystemTime};
use std::{io, iter};

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use super::{SILENCE, body, header, tls};
use crate::FetchError;

const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
const MAX_EXPLANATION: u64 = 16 << 10;
const EXPLANATION_TIME: Duration = Duration::from_millis(500);

/// A reply that is not a success.
pub(crate) struct Refusal {
    pub status: StatusCode,
    /// The one word of the body that is kept: S3's or a registry's code for the error.
    pub code: Option<String>,
    retry_after: Option<Duration>,
}

impl Refusal {
    pub async fn read(reply: Response) -> Self {
        let status = reply.status();
        let retry_after = header(&reply, RETRY_AFTER).and_then(retry_after);
        let text = tokio::time::timeout(EXPLANATION_TIME, body(reply, MAX_EXPLANATION)).await;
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
            408 | 429 | 500.. => FetchError::Away { reason, retry_after: self.retry_after },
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

pub(crate) async fn success(reply: Response) -> Result<Response, FetchError> {
    if reply.status().is_success() {
        return Ok(reply);
    }
    Err(Refusal::read(reply).await.advise("check the credentials"))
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

pub(super) fn silent(time: Duration) -> FetchError {
    FetchError::away(format!("no answer for {} s", time.as_secs()))
}

pub(super) fn classify(error: reqwest::Error) -> FetchError {
    let error = error.without_url();
    if let Some(tls) = causes(&error).find_map(|cause| cause.downcast_ref()) {
        FetchError::lacks(tls::explain(tls))
    } else if error.is_timeout() {
        silent(SILENCE)
    } else if error.is_connect() {
        FetchError::away(format!("cannot connect: {}", root_cause(&error)))
    } else if error.is_builder() {
        FetchError::lacks(format!("cannot make the request: {}", root_cause(&error)))
    } else if causes(&error).any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse)) {
        FetchError::lacks(format!("the reply is not HTTP: {}", root_cause(&error)))
    } else {
        FetchError::away(format!("the connection was cut: {}", root_cause(&error)))
    }
}

pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&cause| {
        // The source of an `io::Error` skips the error that it wraps.
        match cause.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => cause.source(),
        }
    })
}

pub(super) fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
