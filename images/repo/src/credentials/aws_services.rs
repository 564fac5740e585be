//! The services that hand a process temporary AWS keys. `object_store` speaks their protocols, over
//! our client; which one to ask is decided here, so that nothing falls through to another.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, RetryConfig};
use reqwest::header::HeaderMap;

use super::variable;
use crate::FetchError;
use crate::net::{self, Call, Client};

/// Outside Amazon's cloud, nothing answers at the instance's address, and a command waits only
/// two seconds for a channel.
const INSTANCE_TIME: Duration = Duration::from_secs(1);
const MAX_ANSWER: u64 = 64 << 10;

const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const ROLE: &str = "AWS_ROLE_ARN";
const RELATIVE_URI: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

/// `None` if requests go unsigned.
pub(crate) type Keys = Option<Arc<AwsCredential>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyService {
    WebIdentity,
    Container,
    Instance,
}

impl KeyService {
    pub fn choose() -> Option<Self> {
        let is_set = |name| variable(name).is_some();
        if is_set(TOKEN_FILE) && is_set(ROLE) {
            Some(Self::WebIdentity)
        } else if is_set(RELATIVE_URI) || is_set(FULL_URI) {
            Some(Self::Container)
        } else {
            let disabled = variable("AWS_EC2_METADATA_DISABLED").unwrap_or_default();
            (!disabled.eq_ignore_ascii_case("true")).then_some(Self::Instance)
        }
    }

    pub async fn ask(self, client: &Client, region: &str) -> Result<Keys, FetchError> {
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name("unused")
            .with_region(region)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Transport(client.clone()))
            // The library skips a container's address that comes without a token.
            .with_config(Key::ContainerAuthorizationTokenFile, "/dev/null");
        for (key, name) in [
            (Key::WebIdentityTokenFile, TOKEN_FILE),
            (Key::RoleArn, ROLE),
            (Key::RoleSessionName, "AWS_ROLE_SESSION_NAME"),
            (Key::StsEndpoint, "AWS_ENDPOINT_URL_STS"),
            (Key::ContainerCredentialsRelativeUri, RELATIVE_URI),
            (Key::ContainerCredentialsFullUri, FULL_URI),
            (Key::ContainerAuthorizationTokenFile, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        ] {
            if let Some(value) = variable(name) {
                builder = builder.with_config(key, value);
            }
        }
        if let Some(endpoint) = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            builder = builder.with_metadata_endpoint(endpoint.trim_end_matches('/'));
        }
        let keys = async { builder.build()?.credentials().get_credential().await };
        let name = match self {
            Self::WebIdentity => "STS",
            Self::Container => "the container's agent",
            Self::Instance => {
                return Ok(tokio::time::timeout(INSTANCE_TIME, keys)
                    .await
                    .ok()
                    .and_then(Result::ok));
            }
        };
        // The library's own words may quote a token.
        keys.await.map(Some).map_err(|error| {
            let ours = net::causes(&error).find_map(|cause| cause.downcast_ref().cloned());
            let why = ours.unwrap_or(FetchError::lacks("its token file or its answer is unusable"));
            why.about(&format!("no AWS keys from {name}"))
        })
    }
}

#[derive(Clone, Debug)]
struct Transport(Client);

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let exchange = async {
            let url = request.uri().to_string().parse().map_err(FetchError::lacks)?;
            let mut call = Call::new(request.method().clone(), url);
            call.body = request.body().as_bytes().cloned().unwrap_or_default().into();
            // As credentials, so that they follow no redirect.
            let add = |_: &_, headers: &mut HeaderMap| headers.extend(request.headers().clone());
            let reply = net::success(self.0.send(&call, &add).await?).await?;
            Ok(HttpResponse::new(net::body(reply, MAX_ANSWER).await?.into()))
        };
        exchange.await.map_err(|why: FetchError| HttpError::new(HttpErrorKind::Unknown, why))
    }
}
