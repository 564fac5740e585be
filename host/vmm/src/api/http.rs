//! The little of HTTP/1.1 that the API needs, on byte slices.

use serde_json::json;

use crate::error::{Context, Error, ensure};
use crate::monitor::Outcome;

const MAX_HEAD_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;
/// Firecracker's.
pub const DEFAULT_BODY_LIMIT: usize = 51_200;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[derive(Debug, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub enum Parsed {
    /// Never the answer to more than a head and a body of the largest sizes.
    Partial {
        expects_continue: bool,
    },
    Whole {
        request: Request,
        length: usize,
        is_last: bool,
    },
}

/// Reads the request at the start of `input`.
pub fn parse(input: &[u8], body_limit: usize) -> Result<Parsed, Error> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let status = head.parse(&input[..input.len().min(MAX_HEAD_BYTES)]).context("malformed HTTP")?;
    let httparse::Status::Complete(head_bytes) = status else {
        ensure!(input.len() < MAX_HEAD_BYTES, "the headers are over {MAX_HEAD_BYTES} bytes");
        return Ok(Parsed::Partial { expects_continue: false });
    };

    let mut body_bytes = None;
    let mut expects_continue = false;
    let mut is_last = head.version == Some(0);
    for header in head.headers.iter() {
        let value = String::from_utf8_lossy(header.value).trim().to_ascii_lowercase();
        match header.name.to_ascii_lowercase().as_str() {
            "content-length" => {
                let length: usize = value.parse().context("malformed Content-Length")?;
                ensure!(
                    *body_bytes.get_or_insert(length) == length,
                    "Content-Length has two values"
                );
            }
            "transfer-encoding" => {
                ensure!(
                    value == "identity",
                    "Transfer-Encoding is not supported; send Content-Length"
                );
            }
            "expect" => expects_continue = value == "100-continue",
            "connection" => is_last |= value.split(',').any(|option| option.trim() == "close"),
            _ => {}
        }
    }
    let body_bytes = body_bytes.unwrap_or(0);
    ensure!(body_bytes <= body_limit, "the body is over {body_limit} bytes");

    let length = head_bytes.saturating_add(body_bytes);
    let Some(body) = input.get(head_bytes..length) else {
        return Ok(Parsed::Partial { expects_continue });
    };
    let target = head.path.unwrap_or_default();
    // Some clients send the whole URL.
    let path = match target.strip_prefix("http://") {
        Some(rest) => rest.find('/').map_or("/", |at| &rest[at..]),
        None => target,
    };
    let method = head.method.unwrap_or_default().to_owned();
    let request = Request { method, path: path.to_owned(), body: body.to_vec() };
    Ok(Parsed::Whole { request, length, is_last })
}

pub struct Response {
    pub outcome: Outcome,
    /// The request has used something that Firecracker means to remove.
    pub is_deprecated: bool,
}

impl From<Error> for Response {
    fn from(error: Error) -> Self {
        Self { outcome: Err(error), is_deprecated: false }
    }
}

impl Response {
    pub fn to_bytes(&self, is_last: bool) -> Vec<u8> {
        let fault = |error: &Error| Some(json!({"fault_message": error.one_line()}).to_string());
        let (status, body) = match &self.outcome {
            Ok(Some(value)) => ("200 OK", Some(value.to_string())),
            Ok(None) => ("204 No Content", None),
            Err(error @ Error::TooLarge(_)) => ("413 Payload Too Large", fault(error)),
            Err(error) => ("400 Bad Request", fault(error)),
        };
        let notice = if self.is_deprecated { "Deprecation: true\r\n" } else { "" };
        let connection = if is_last { "close" } else { "keep-alive" };
        let rest = body.map_or("\r\n".to_owned(), |body| {
            let length = body.len();
            format!("Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}")
        });
        format!("HTTP/1.1 {status}\r\nConnection: {connection}\r\n{notice}{rest}").into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_request_is_whole_exactly_when_its_last_byte_has_come(
            body: Vec<u8>,
            following: Vec<u8>,
            cut: prop::sample::Index,
        ) {
            let head = format!("PUT http://host/a HTTP/1.1\r\ncontent-LENGTH: {}\r\n\r\n", body.len());
            let length = head.len() + body.len();
            let input = [head.as_bytes(), &body, &following].concat();
            let partial = parse(&input[..cut.index(length)], DEFAULT_BODY_LIMIT).unwrap();
            prop_assert_eq!(partial, Parsed::Partial { expects_continue: false });
            let request = Request { method: "PUT".into(), path: "/a".into(), body };
            prop_assert_eq!(parse(&input, DEFAULT_BODY_LIMIT).unwrap(), Parsed::Whole { request, length, is_last: false });
        }

        #[test]
        fn no_input_makes_a_client_buffer_without_bound(
            start in "(GET / HTTP/1.1\r\n)?(Content-Length: [0-9]{1,25}\r\n|\r\n|[ -~]{0,9}){0,4}",
            filler: u8,
        ) {
            let mut input = start.into_bytes();
            input.resize(MAX_HEAD_BYTES + DEFAULT_BODY_LIMIT, filler);
            let wants_more = matches!(parse(&input, DEFAULT_BODY_LIMIT), Ok(Parsed::Partial { .. }));
            prop_assert!(!wants_more);
        }
    }
}
