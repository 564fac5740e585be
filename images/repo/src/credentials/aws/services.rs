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

use super::endpoint;
use super::issued::MAX_ANSWER;
use super::sts::Role;
use crate::FetchError;
use crate::credentials::variable;
use crate::net::{self, Call, Client};

/// Outside Amazon's cloud, nothing answers at the instance's address, and a command waits only
/// two seconds for a channel.
const INSTANCE_TIME: Duration = Duration::from_secs(1);

const RELATIVE_URI: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

/// `None` if requests go unsigned.
pub(crate) type Keys = Option<Arc<AwsCredential>>;

pub(super) enum KeyService {
    WebIdentity { token_file: String, role: Role },
    Container,
    Instance,
}

/// Each is `None` unless the process's variables allow that service.
impl KeyService {
    pub fn web_identity() -> Option<Self> {
        let role = Role::new(variable("AWS_ROLE_ARN")?, variable("AWS_ROLE_SESSION_NAME"));
        Some(Self::WebIdentity { token_file: variable("AWS_WEB_IDENTITY_TOKEN_FILE")?, role })
    }

    pub fn container() -> Option<Self> {
        variable(RELATIVE_URI).or_else(|| variable(FULL_URI)).map(|_| Self::Container)
    }

    pub fn instance() -> Option<Self> {
        let disabled = variable("AWS_EC2_METADATA_DISABLED").unwrap_or_default();
        (!disabled.eq_ignore_ascii_case("true")).then_some(Self::Instance)
    }

    pub async fn ask(self, client: &Client, region: &str) -> Result<Keys, FetchError> {
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name("unused")
            .with_region(region)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Transport(client.clone()))
            // The library skips a container's address that comes without a token.
            .with_config(Key::ContainerAuthorizationTokenFile, "/dev/null");
        let settings = match &self {
            Self::WebIdentity { token_file, role } => vec![
                (Key::WebIdentityTokenFile, Some(token_file.clone())),
                (Key::RoleArn, Some(role.arn.clone())),
                (Key::RoleSessionName, Some(role.session_name.clone())),
                (Key::StsEndpoint, endpoint::configured("STS")),
            ],
            Self::Container => vec![
                (Key::ContainerCredentialsRelativeUri, variable(RELATIVE_URI)),
                (Key::ContainerCredentialsFullUri, variable(FULL_URI)),
                (
                    Key::ContainerAuthorizationTokenFile,
                    variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
                ),
            ],
            Self::Instance => {
                let endpoint = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT");
                vec![(Key::MetadataEndpoint, endpoint.map(|url| url.trim_end_matches('/').into()))]
            }
        };
        for (key, value) in settings {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let keys = async { builder.build()?.credentials().get_credential().await };
        let name = match self {
            Self::WebIdentity { .. } => "STS",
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
