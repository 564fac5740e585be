//! The one HTTP client, under web servers, buckets and registries alike.
//!
//! Credentials are added hop by hop, and only on the scheme, host and port that a call names. No
//! message holds a URL or a reply's body, because either may hold a secret. Scattered damage costs
//! a request for each block, so requests carry no header that they can do without.

mod authorities;
mod failure;
mod response;
mod scripted;
mod timeouts;
pub(crate) mod tls;
mod upload;

use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use reqwest::header::{CONTENT_LENGTH, HeaderMap, HeaderValue, LOCATION, RANGE};
use reqwest::{Method, Request, Response, StatusCode, Url, redirect};
use tokio::time::timeout;

pub(crate) use self::failure::causes;
pub(crate) use self::response::{ErrorResponse, body, chunk, found, header, success};
pub use self::scripted::Script;
pub(crate) use self::timeouts::{READ_TIMEOUT, UPLOAD_TIMEOUT, time_limit, within};
pub(crate) use self::upload::Payload;
use crate::{FetchError, OriginError};

/// Some CDNs and firewalls refuse a request without one.
const USER_AGENT: &str = concat!("rekindle/", env!("CARGO_PKG_VERSION"));
const IDLE_CONNECTIONS: usize = 16;
const IDLE_TIME: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;

/// A request without its credentials. It can be sent more than once.
pub(crate) struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Payload,
}

impl Call {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: Bytes::new().into() }
    }

    /// `range` is not empty.
    pub fn get(url: Url, range: Option<&Range<u64>>) -> Self {
        let mut call = Self::new(Method::GET, url);
        let value = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        call.headers.extend(value.and_then(|value| Some((RANGE, value.try_into().ok()?))));
        call
    }

    pub fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }

    pub fn is_read(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }
}

/// Adds credentials to the headers of a request for a URL.
pub(crate) type Authorize<'a> = &'a (dyn Fn(&Url, &mut HeaderMap) + Sync);

/// Clones share their connections.
#[derive(Clone, Debug)]
pub(crate) enum Client {
    Network { proxied: Arc<Route>, direct: Arc<Route> },
    Scripted(Script),
}

#[derive(Debug)]
pub(crate) struct Route {
    pooled: reqwest::Client,
    /// Opens a connection for each request.
    unpooled: reqwest::Client,
}

impl Client {
    pub fn new(ca_certs: &[PathBuf]) -> Result<Self, OriginError> {
        let tls = tls::client_config(ca_certs)?;
        let client = |is_direct, idle_connections| {
            let builder = reqwest::Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .user_agent(USER_AGENT)
                .connect_timeout(READ_TIMEOUT)
                .pool_idle_timeout(IDLE_TIME)
                .pool_max_idle_per_host(idle_connections)
                .redirect(redirect::Policy::none());
            let builder = if is_direct { builder.no_proxy() } else { builder };
            builder.build().map_err(|error| OriginError::Client(failure::root_cause(&error)))
        };
        let route = |is_direct| {
            let pooled = client(is_direct, IDLE_CONNECTIONS)?;
            let unpooled = client(is_direct, 0)?;
            Ok(Arc::new(Route { pooled, unpooled }))
        };
        Ok(Self::Network { proxied: route(false)?, direct: route(true)? })
    }

    /// Follows redirects, and returns the last reply whatever its status.
    pub async fn send(
        &self,
        call: &Call,
        authorize: Authorize<'_>,
    ) -> Result<Response, FetchError> {
        let mut url = call.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut headers = call.headers.clone();
            if url.origin() == call.url.origin() {
                authorize(&url, &mut headers);
            }
            let reply = self.hop(call, &url, headers).await?;
            let is_redirect = match reply.status() {
                StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
                status => status.is_redirection() && call.is_read(),
            };
            let Some(location) = header(&reply, LOCATION).filter(|_| is_redirect) else {
                return Ok(reply);
            };
            url = join(&url, location).ok_or(FetchError::lacks("a redirect leads nowhere"))?;
            // The body of a POST may be a credential.
            if call.method == Method::POST && url.origin() != call.url.origin() {
                return Err(FetchError::lacks("a redirect would take a POST to another host"));
            }
        }
        Err(FetchError::lacks(format!("more than {MAX_REDIRECTS} redirects in a row")))
    }

    async fn hop(
        &self,
        call: &Call,
        url: &Url,
        headers: HeaderMap,
    ) -> Result<Response, FetchError> {
        let (proxied, direct) = match self {
            Self::Network { proxied, direct } => (proxied, direct),
            Self::Scripted(script) => return script.answer(url, &headers),
        };
        // To a proxy, these addresses would mean its own.
        let is_link_local = matches!(address(url), Some(IpAddr::V4(ip)) if ip.is_link_local());
        let route = if is_loopback(url) || is_link_local { direct } else { proxied };
        let send = async |client: &reqwest::Client| {
            let mut request = Request::new(call.method.clone(), url.clone());
            *request.headers_mut() = headers.clone();
            let sent = Arc::default();
            if matches!(call.method, Method::PUT | Method::POST) {
                request.headers_mut().insert(CONTENT_LENGTH, call.body.size().into());
                *request.body_mut() = Some(call.body.open(&sent));
            }
            let read_timeout = call.body.read_timeout();
            let mut reply = pin!(client.execute(request));
            let mut seen = 0;
            loop {
                match timeout(read_timeout, &mut reply).await {
                    Ok(reply) => return Ok(reply),
                    Err(_) if sent.load(Relaxed) > seen => seen = sent.load(Relaxed),
                    Err(_) => return Err(timeouts::timed_out(read_timeout)),
                }
            }
        };
        match send(&route.pooled).await? {
            // A server may close an idle connection just as it is reused, and its neighbours too.
            Err(error) if error.is_request() && !error.is_connect() && !error.is_timeout() => {
                send(&route.unpooled).await?
            }
            reply => reply,
        }
        .map_err(failure::classify)
    }
}

/// The HTTP URL that a server means by `reference`.
pub(crate) fn join(base: &Url, reference: &str) -> Option<Url> {
    base.join(reference).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// `path` under `base`, with the same query.
pub(crate) fn under(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

/// The value of an `Authorization` header.
pub(crate) fn authorization(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(crate) fn basic(user: &[u8], password: &[u8]) -> Option<HeaderValue> {
    authorization("Basic", &BASE64_STANDARD.encode([user, b":", password].concat()))
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || address(url).is_some_and(|ip| ip.is_loopback())
}

fn address(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}
