//! Finds a bucket's region, endpoint and keys, from the variables and files that Amazon's tools read.
//!
//! A tenant's come from what its [`Credentials`] name and from nowhere else. No message quotes a file.
//!
//! `aws-config` is not used: it brings an SDK for each service, for three requests, and resolves a
//! profile with the process's environment and programs, which a tenant's must never reach.

mod chain;
mod endpoint;
mod issued;
mod process;
mod profiles;
mod services;
mod sso;
mod sts;

use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use self::chain::{Chain, Source};
pub(crate) use self::endpoint::{domain, signature};
use self::profiles::Profiles;
pub(crate) use self::services::Keys;
use super::{Credentials, variable};
use crate::FetchError;
use crate::net::Client;

/// Amazon's services hand out keys that last for at least five minutes more.
const FRESH_TIME: Duration = Duration::from_secs(240);
/// Refusals do not start another search for keys this soon after one that found none.
const ANONYMOUS_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Account {
    pub region: String,
    pub endpoint: Option<String>,
    tenant: Option<Credentials>,
    found: Mutex<Option<(Instant, Keys)>>,
}

impl Account {
    pub fn new(tenant: Option<&Credentials>) -> Self {
        let (region, endpoint) = match tenant {
            Some(tenant) => (tenant.aws_region.clone(), tenant.aws_endpoint.clone()),
            None => {
                // A file that cannot be read is reported when keys are needed.
                let profiles = Profiles::own().unwrap_or_default();
                let profile = profiles.get(variable("AWS_PROFILE").as_deref().unwrap_or("default"));
                let setting = |names: [&str; 2], key| {
                    names.into_iter().find_map(variable).or_else(|| profile?.get(key).cloned())
                };
                (
                    setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region"),
                    setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url"),
                )
            }
        };
        let region = region.unwrap_or_else(|| "us-east-1".to_owned());
        Self { region, endpoint, tenant: tenant.cloned(), found: Mutex::default() }
    }

    /// Searches again if the keys at hand are old, or are the `refused` ones.
    pub async fn keys(&self, client: &Client, refused: Option<&Keys>) -> Result<Keys, FetchError> {
        let mut found = self.found.lock().await;
        let mut fallback = None;
        if let Some((since, keys)) = &*found {
            let is_refused = refused == Some(keys);
            let life = match keys {
                _ if !is_refused => FRESH_TIME,
                Some(_) => Duration::ZERO,
                None => ANONYMOUS_TIME,
            };
            if since.elapsed() < life {
                return Ok(keys.clone());
            }
            fallback = keys.clone();
        }
        // Keys that may still work are better than none.
        let keys = match self.search(client).await {
            Ok(keys) => keys.or(fallback),
            Err(why) => Some(fallback.ok_or(why)?),
        };
        *found = Some((Instant::now(), keys.clone()));
        Ok(keys)
    }

    async fn search(&self, client: &Client) -> Result<Keys, FetchError> {
        let tenant = self.tenant.clone();
        let chain = blocking(move || Chain::find(tenant.as_ref())).await?;
        let Some(Chain { source, roles }) = chain else { return Ok(None) };
        let from = |what| move |why: FetchError| why.about(&format!("no AWS keys from {what}"));
        let mut keys = match source {
            Source::Stored(keys) => Arc::new(keys),
            Source::Process(line) => {
                let keys = blocking(move || process::keys(&line)).await;
                keys.map_err(from("credential_process"))?.into()
            }
            Source::Sso(role) => role.keys(client).await.map_err(from("SSO"))?.into(),
            Source::Service(service) => match service.ask(client, &self.region).await? {
                Some(keys) => keys,
                None if roles.is_empty() => return Ok(None),
                None => return Err(from("the instance")(FetchError::away("it did not answer"))),
            },
        };
        for role in roles {
            let sts = endpoint::url(self.sts_endpoint(), "sts", &self.region);
            let assumed = async { role.assume(client, sts?, &self.region, signable(&keys)?).await };
            keys = assumed.await.map_err(from("STS"))?.into();
        }
        signable(&keys)?;
        Ok(Some(keys))
    }

    /// A server that stands in for Amazon has its own STS, unless it was named for S3 alone.
    fn sts_endpoint(&self) -> Option<String> {
        let shared = self.endpoint.clone();
        if self.tenant.is_some() {
            return shared;
        }
        endpoint::configured("STS").or(shared.filter(|_| variable("AWS_ENDPOINT_URL_S3").is_none()))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, FetchError> {
    tokio::task::spawn_blocking(work).await.map_err(FetchError::away)?.map_err(FetchError::lacks)
}

/// The signer panics on what cannot be a header.
fn signable(keys: &AwsCredential) -> Result<&AwsCredential, FetchError> {
    let is_plain = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
    match is_plain(&keys.key_id) && keys.token.iter().all(is_plain) {
        true => Ok(keys),
        false => Err(FetchError::lacks("the AWS key or token holds odd characters; correct it")),
    }
}
