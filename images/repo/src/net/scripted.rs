//! Origins whose replies come from a function, for the fuzzer: whatever address a reply names, no
//! connection is made.

use std::sync::Arc;

use reqwest::header::HeaderMap;
use reqwest::{Response, ResponseBuilderExt, Url};

use crate::FetchError;

type Reply = hyper::Response<Vec<u8>>;

/// Is given each request's URL and headers. `None` is a server that is away.
#[derive(Clone, derive_more::Debug)]
#[debug("Script")]
#[expect(clippy::type_complexity)]
pub struct Script(pub Arc<dyn Fn(&str, &HeaderMap) -> Option<Reply> + Send + Sync>);

impl Script {
    pub(super) fn answer(&self, url: &Url, headers: &HeaderMap) -> Result<Response, FetchError> {
        let reply = self.0(url.as_str(), headers).ok_or(FetchError::away("cannot connect"))?;
        let (parts, body) = reply.into_parts();
        let reply = hyper::Response::builder().status(parts.status).url(url.clone()).body(body);
        let mut reply = Response::from(reply.map_err(FetchError::lacks)?);
        *reply.headers_mut() = parts.headers;
        Ok(reply)
    }
}
