//! Turns a request into a reply, with no header that a client or a cache can do without.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{
    ACCEPT_RANGES, ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, IF_RANGE,
    RANGE,
};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};

use crate::body::FileBody;
use crate::files::Files;
use crate::range::{self, Selection};

const FOR_A_YEAR: HeaderValue = HeaderValue::from_static("max-age=31536000");
const NO_CACHE: HeaderValue = HeaderValue::from_static("no-cache");

pub(crate) async fn answer(files: Arc<Files>, request: Request<Incoming>) -> Response<FileBody> {
    let (request, _) = request.into_parts();
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        let mut reply = refusal(StatusCode::METHOD_NOT_ALLOWED);
        reply.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return reply;
    }
    let work = tokio::task::spawn_blocking(move || serve(&files, &request));
    match work.await.unwrap_or_else(|error| Err(error.into())) {
        Ok(reply) => reply,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => refusal(StatusCode::FORBIDDEN),
        Err(error) => {
            tracing::debug!("cannot read the repository: {error}");
            refusal(StatusCode::SERVICE_UNAVAILABLE)
        }
    }
}

fn serve(files: &Files, request: &Parts) -> io::Result<Response<FileBody>> {
    let path = request.uri.path();
    let Some((file, size)) = files.open(path)? else { return Ok(refusal(StatusCode::NOT_FOUND)) };
    let is_get = request.method == Method::GET;
    // We hand out no validators, so the condition of an `If-Range` never holds.
    let range =
        request.headers.get(RANGE).filter(|_| is_get && !request.headers.contains_key(IF_RANGE));

    let reply = Response::builder();
    let (reply, range) = match range::select(range.and_then(|range| range.to_str().ok()), size) {
        Selection::Whole => (reply.header(ACCEPT_RANGES, "bytes"), 0..size),
        Selection::Part(range) => {
            let sent = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            (reply.status(StatusCode::PARTIAL_CONTENT).header(CONTENT_RANGE, sent), range)
        }
        Selection::Unsatisfiable => {
            let mut reply = refusal(StatusCode::RANGE_NOT_SATISFIABLE);
            let size = format!("bytes */{size}").try_into().map_err(io::Error::other)?;
            reply.headers_mut().insert(CONTENT_RANGE, size);
            return Ok(reply);
        }
    };
    reply
        .header(CACHE_CONTROL, if is_immutable(path) { FOR_A_YEAR } else { NO_CACHE })
        .header(CONTENT_LENGTH, range.end - range.start)
        .body(if is_get { FileBody::read(file, range)? } else { FileBody::default() })
        .map_err(io::Error::other)
}

/// A release is not: it can gain a signature.
fn is_immutable(path: &str) -> bool {
    path.rsplit('/').nth(1) == Some("packs")
}

/// Not to be cached: a release that is missing now may be published in a moment.
fn refusal(status: StatusCode) -> Response<FileBody> {
    let mut reply = Response::new(FileBody::default());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CACHE_CONTROL, NO_CACHE);
    reply
}
