//! Finds a bucket's region, endpoint and keys, from the variables and files that Amazon's tools read.
//!
//! A tenant's come from what its [`Credentials`] name and from nowhere else. No message quotes a file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use super::aws_services::{KeyService, Keys};
use super::{Credentials, in_home, read, variable};
use crate::FetchError;
use crate::net::Client;

/// Amazon's services hand out keys that last for at least five minutes more.
const FRESH_TIME: Duration = Duration::from_secs(240);
/// Refusals do not start another search for keys this soon after one that found none.
const ANONYMOUS_TIME: Duration = Duration::from_secs(5);
/// Ways to get keys that need Amazon's own tools.
const UNSUPPORTED: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];

type Profile = HashMap<String, String>;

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
                let mut profile = own_profile().unwrap_or_default();
                let mut setting = |names: [&str; 2], key| {
                    names.into_iter().find_map(variable).or_else(|| profile.remove(key))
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
        let stored = tokio::task::spawn_blocking(move || stored_keys(tenant.as_ref()));
        let keys = match stored.await.map_err(FetchError::away)?.map_err(FetchError::lacks)? {
            None if self.tenant.is_none() => match KeyService::choose() {
                Some(service) => service.ask(client, &self.region).await?,
                None => None,
            },
            keys => keys.map(Arc::new),
        };
        // The signer panics on what cannot be a header.
        let is_plain = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
        if !keys.iter().all(|keys| is_plain(&keys.key_id) && keys.token.iter().all(is_plain)) {
            return Err(FetchError::lacks("the AWS key or token holds odd characters; correct it"));
        }
        Ok(keys)
    }
}

fn stored_keys(tenant: Option<&Credentials>) -> Result<Option<AwsCredential>, String> {
    let Some(tenant) = tenant else {
        return match keys_from(|key| variable(&key.to_uppercase()))? {
            None if KeyService::choose() != Some(KeyService::WebIdentity) => {
                keys_in(&own_profile()?)
            }
            keys => Ok(keys),
        };
    };
    let Some(path) = &tenant.aws_credentials else { return Ok(None) };
    let name = tenant.aws_profile.as_deref().unwrap_or("default");
    let keys = keys_in(&section(&read(path, false)?.unwrap_or_default(), name))?;
    keys.map(Some).ok_or_else(|| format!("{path:?} has no keys under [{name}]; add them"))
}

fn keys_in(profile: &Profile) -> Result<Option<AwsCredential>, String> {
    match UNSUPPORTED.iter().find(|key| profile.contains_key(**key)) {
        Some(key) => Err(format!(
            "the AWS profile uses {key}; pass the output of `aws configure export-credentials`"
        )),
        None => keys_from(|key| profile.get(key).cloned()),
    }
}

fn keys_from(get: impl Fn(&str) -> Option<String>) -> Result<Option<AwsCredential>, String> {
    match (get("aws_access_key_id"), get("aws_secret_access_key")) {
        (Some(key_id), Some(secret_key)) => {
            Ok(Some(AwsCredential { key_id, secret_key, token: get("aws_session_token") }))
        }
        (None, None) => Ok(None),
        _ => Err("an AWS access key needs both its id and its secret; give the other".to_owned()),
    }
}

/// The process's profile: the configuration file's section, overlaid with the credentials file's.
fn own_profile() -> Result<Profile, String> {
    let named = variable("AWS_PROFILE");
    let name = named.as_deref().unwrap_or("default");
    let mut profile = Profile::new();
    for (setting, usual) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let Some(path) = variable(setting).map(PathBuf::from).or_else(|| in_home(usual)) else {
            continue;
        };
        profile.extend(section(&read(&path, true)?.unwrap_or_default(), name));
    }
    if profile.is_empty() && named.is_some() {
        return Err(format!("there is no AWS profile {name:?}; correct AWS_PROFILE"));
    }
    Ok(profile)
}

/// The settings under `[name]` or `[profile name]`.
fn section(text: &str, name: &str) -> Profile {
    let mut profile = Profile::new();
    let mut inside = false;
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((title, _)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
            inside = title.strip_prefix("profile ").unwrap_or(title).trim() == name;
        } else if let Some((key, value)) = line.split_once('=')
            && inside
            && !value.is_empty()
        {
            profile.insert(key.trim().to_lowercase(), value.trim().to_owned());
        }
    }
    profile
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_has_only_its_own_keys() {
        let file = "[default]\naws_access_key_id=A\naws_secret_access_key = a=\n\
                    # aws_session_token = old\n[profile half] ; note\r\nAWS_ACCESS_KEY_ID = B\r\n\
                    [role]\nrole_arn = arn\n";
        let keys = |name| keys_in(&section(file, name));
        let expected = AwsCredential { key_id: "A".into(), secret_key: "a=".into(), token: None };
        assert_eq!(keys("default"), Ok(Some(expected)));
        assert_eq!(keys("other"), Ok(None));
        assert!(keys("half").unwrap_err().contains("both"));
        assert!(keys("role").unwrap_err().contains("role_arn"));
    }
}
