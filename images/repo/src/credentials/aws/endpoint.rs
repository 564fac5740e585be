//! Where Amazon's services are, and how a request to one is signed.

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpRequest, HttpRequestBody};
use reqwest::Url;
use reqwest::header::HeaderMap;

use crate::FetchError;
use crate::credentials::variable;
use crate::net::Call;

pub(crate) fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

/// The process's own choice of an endpoint for `service`, which is named as in the variable.
pub(super) fn configured(service: &str) -> Option<String> {
    variable(&format!("AWS_ENDPOINT_URL_{service}")).or_else(|| variable("AWS_ENDPOINT_URL"))
}

/// `chosen`, or else Amazon's `host` in that region.
pub(super) fn url(chosen: Option<String>, host: &str, region: &str) -> Result<Url, FetchError> {
    // It becomes part of a host's name.
    if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(FetchError::lacks("its region is not valid"));
    }
    let url = chosen.unwrap_or_else(|| format!("https://{host}.{region}.{}", domain(region)));
    url.parse().map_err(|_| FetchError::lacks("its endpoint is no URL"))
}

/// The headers that sign `call` for `url`. A request that cannot be signed gets none, and is refused.
pub(crate) fn signature(
    keys: &AwsCredential,
    (service, region): (&str, &str),
    call: &Call,
    url: &Url,
) -> Option<HeaderMap> {
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = url.as_str().parse().ok()?;
    // With the body's digest signed, the server refuses an upload that was damaged on its way.
    AwsAuthorizer::new(keys, service, region)
        .try_authorize(&mut request, Some(&call.body.sha256().0))
        .ok()?;
    Some(request.into_parts().0.headers)
}
