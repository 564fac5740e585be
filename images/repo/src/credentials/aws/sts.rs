//! Assumes a role, with STS's `AssumeRole`.

use bytes::Bytes;
use object_store::aws::AwsCredential;
use reqwest::header::HeaderMap;
use reqwest::{Method, Url};
use serde::Deserialize;

use super::endpoint;
use super::issued::{IssuedKeys, MAX_ANSWER};
use super::profiles::Settings;
use crate::FetchError;
use crate::net::{self, Call, Client};

pub(super) struct Role {
    pub arn: String,
    pub session_name: String,
    external_id: Option<String>,
    duration_seconds: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Response {
    assume_role_result: Outcome,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outcome {
    credentials: IssuedKeys,
}

impl Role {
    pub fn new(arn: String, session_name: Option<String>) -> Self {
        let session_name = session_name.unwrap_or_else(|| "rekindle".to_owned());
        Self { arn, session_name, external_id: None, duration_seconds: None }
    }

    /// `None` if the profile names none.
    pub fn of(profile: &Settings) -> Result<Option<Self>, &'static str> {
        let get = |key: &str| profile.get(key).cloned();
        let Some(arn) = get("role_arn") else { return Ok(None) };
        if profile.contains_key("mfa_serial") {
            return Err("needs an MFA code; pass the output of `aws configure export-credentials`");
        }
        Ok(Some(Self {
            external_id: get("external_id"),
            duration_seconds: get("duration_seconds"),
            ..Self::new(arn, get("role_session_name"))
        }))
    }

    pub async fn assume(
        &self,
        client: &Client,
        sts: Url,
        region: &str,
        keys: &AwsCredential,
    ) -> Result<AwsCredential, FetchError> {
        let mut form = sts.clone();
        form.query_pairs_mut()
            .extend_pairs([("Action", "AssumeRole"), ("Version", "2011-06-15")])
            .extend_pairs([("RoleArn", &self.arn), ("RoleSessionName", &self.session_name)])
            .extend_pairs(self.external_id.iter().map(|id| ("ExternalId", id)))
            .extend_pairs(self.duration_seconds.iter().map(|time| ("DurationSeconds", time)));
        let body = Bytes::from(form.query().unwrap_or_default().to_owned()).into();
        let call = Call { body, ..Call::new(Method::POST, sts) }
            .with("content-type", "application/x-www-form-urlencoded");
        let sign = |url: &Url, headers: &mut HeaderMap| {
            let signature = endpoint::signature(keys, ("sts", region), &call, url);
            headers.extend(signature.unwrap_or_default());
        };
        let reply = net::success(client.send(&call, &sign).await?).await?;
        let body = net::body(reply, MAX_ANSWER).await?;
        let response: Response = quick_xml::de::from_reader(&body[..])
            .map_err(|_| FetchError::lacks("its answer holds no keys"))?;
        Ok(response.assume_role_result.credentials.into())
    }
}
