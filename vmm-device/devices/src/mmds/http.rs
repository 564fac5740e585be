//! The service's HTTP: bytes of a request in, bytes of a response out.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Settings, Store};

/// A request is only a head: as in Firecracker, one that announces a body is refused at once.
pub(super) const MAX_REQUEST_BYTES: usize = 4096;
const MAX_TOKEN_SECONDS: u64 = 21_600;
const TOKEN: [&str; 2] = ["x-metadata-token", "x-aws-ec2-metadata-token"];
const TOKEN_LIFE: [&str; 2] =
    ["x-metadata-token-ttl-seconds", "x-aws-ec2-metadata-token-ttl-seconds"];

pub(super) struct Answer {
    /// How much of the input it answers.
    pub length: usize,
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

struct Response {
    status: &'static str,
    is_json: bool,
    /// Each with its line end.
    headers: String,
    body: String,
}

fn text(status: &'static str, body: impl Into<String>) -> Response {
    Response { status, is_json: false, headers: String::new(), body: body.into() }
}

fn bad_request(why: impl Into<String>) -> Response {
    text("400 Bad Request", why)
}

struct Head<'a>(httparse::Request<'a, 'a>);

impl Head<'_> {
    /// The name and value of the first header that has one of `names`.
    fn find(&self, names: &[&str]) -> Option<(&str, &str)> {
        let is_named = |name: &str| names.iter().any(|wanted| name.eq_ignore_ascii_case(wanted));
        let header = self.0.headers.iter().find(|header| is_named(header.name))?;
        Some((header.name, str::from_utf8(header.value).unwrap_or_default().trim()))
    }

    fn says(&self, name: &str, word: &str) -> bool {
        self.find(&[name]).is_some_and(|(_, value)| value.to_ascii_lowercase().contains(word))
    }

    /// As a JSON pointer.
    fn path(&self) -> String {
        let target = self.0.path.unwrap_or_default();
        let host = usize::from(target.starts_with("http://")) * 2;
        let segments = target.split('/').filter(|segment| !segment.is_empty()).skip(host);
        segments.flat_map(|segment| ["/", segment]).collect()
    }
}

/// `None` while the request is incomplete, which one of [`MAX_REQUEST_BYTES`] never is.
pub(super) fn answer(
    input: &[u8],
    store: &Store,
    settings: Settings,
    now: Instant,
) -> Option<Answer> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = Head(httparse::Request::new(&mut headers));
    let length = match head.0.parse(input) {
        Ok(httparse::Status::Complete(length)) => {
            let body = head.find(&["content-length"]).map_or(Ok(0), |(_, value)| value.parse());
            (body == Ok(0u64)).then_some(length)
        }
        Ok(httparse::Status::Partial) => Some(input.len() + 1),
        Err(_) => None,
    };
    let (response, length, is_last) = match length.filter(|&length| length <= MAX_REQUEST_BYTES) {
        Some(length) if length > input.len() => return None,
        Some(length) => {
            let is_last = head.0.version == Some(0) || head.says("connection", "close");
            (respond(&head, store, settings, now), length, is_last)
        }
        None => (
            bad_request("The request is malformed, is too large or has a body."),
            input.len(),
            true,
        ),
    };
    let Response { status, is_json, headers, body } = response;
    let bytes = format!(
        "HTTP/1.{} {status}\r\nConnection: {}\r\nContent-Type: {}\r\nContent-Length: {}\r\n{headers}\r\n{body}",
        head.0.version.unwrap_or(1),
        if is_last { "close" } else { "keep-alive" },
        if is_json { "application/json" } else { "text/plain" },
        body.len(),
    );
    Some(Answer { length, bytes: bytes.into_bytes(), is_last })
}

fn respond(head: &Head, store: &Store, settings: Settings, now: Instant) -> Response {
    match head.0.method {
        Some("GET") => match check_token(head, store, now) {
            Err(why) if settings.needs_token => text("401 Unauthorized", why),
            _ => look_up(head, store, settings),
        },
        Some("PUT") => issue_token(head, store, now),
        _ => Response {
            headers: "Allow: GET, PUT\r\n".to_owned(),
            ..text("405 Method Not Allowed", "Only GET and PUT are allowed.")
        },
    }
}

fn check_token(head: &Head, store: &Store, now: Instant) -> Result<(), &'static str> {
    let (counter, why) = match head.find(&TOKEN) {
        Some((_, token)) if store.is_valid(token.as_bytes(), now) => return Ok(()),
        Some(_) => (&store.counters.rx_invalid_token, "The token is wrong or has expired."),
        None => (&store.counters.rx_no_token, "Send a token in X-metadata-token."),
    };
    counter.add(1);
    Err(why)
}

fn look_up(head: &Head, store: &Store, settings: Settings) -> Response {
    let document = store.get().unwrap_or_default();
    let path = head.path();
    let is_json = head.says("accept", "application/json") && !settings.is_always_text;
    match document.pointer(&path) {
        None => text("404 Not Found", format!("There is nothing at {path}.")),
        Some(value) if is_json => Response { is_json, ..text("200 OK", value.to_string()) },
        Some(Value::String(string)) => text("200 OK", string),
        Some(Value::Object(fields)) => {
            let line = |(name, value): (&String, &Value)| match value.is_object() {
                true => format!("{name}/"),
                false => name.clone(),
            };
            text("200 OK", fields.iter().map(line).collect::<Vec<_>>().join("\n"))
        }
        Some(_) => text("501 Not Implemented", "Only strings and objects have a text form."),
    }
}

fn issue_token(head: &Head, store: &Store, now: Instant) -> Response {
    // A proxy in the guest must not be made to fetch a token for a stranger.
    if head.find(&["x-forwarded-for"]).is_some() {
        return bad_request("A forwarded request gets no token.");
    }
    if head.path() != "/latest/api/token" {
        return text("404 Not Found", "Tokens come from /latest/api/token.");
    }
    match head.find(&TOKEN_LIFE).map(|(name, seconds)| (name, seconds.parse())) {
        Some((name, Ok(seconds @ 1..=MAX_TOKEN_SECONDS))) => Response {
            headers: format!("{name}: {seconds}\r\n"),
            ..text("200 OK", store.new_token(now + Duration::from_secs(seconds)))
        },
        _ => bad_request(format!("{} must be from 1 to {MAX_TOKEN_SECONDS}.", TOKEN_LIFE[0])),
    }
}
