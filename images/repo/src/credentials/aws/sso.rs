//! Keys from IAM Identity Center, for the token that `aws sso login` left in its cache.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::aws::AwsCredential;
use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderValue};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::endpoint;
use super::issued::{IssuedKeys, MAX_ANSWER};
use super::profiles::{Profiles, Settings};
use crate::FetchError;
use crate::credentials::{in_home, read};
use crate::net::{self, Call, Client, ErrorResponse};

const ADVICE: &str = "run `aws sso login`";
/// A token is renewed this long before it runs out.
const MARGIN: Duration = Duration::from_secs(60);

pub(super) struct SsoRole {
    /// The session's name, or in older profiles the start URL. It names the cached token.
    login: String,
    region: String,
    account: String,
    role: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct CachedToken {
    access_token: String,
    expires_at: String,
    /// Kept for Amazon's tools, which share the file.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RenewedToken {
    access_token: String,
    expires_in: u32,
    refresh_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    role_credentials: IssuedKeys,
}

impl SsoRole {
    /// `None` if the profile does not use SSO.
    pub fn of(profile: &Settings, profiles: &Profiles) -> Result<Option<Self>, String> {
        let (login, session) = match (profile.get("sso_session"), profile.get("sso_start_url")) {
            (Some(name), _) => {
                let session = profiles.get(&format!("sso-session {name}"));
                (name, session.ok_or("names an sso_session that does not exist")?)
            }
            (None, Some(url)) => (url, profile),
            (None, None) => return Ok(None),
        };
        let need = |settings: &Settings, key| {
            settings.get(key).cloned().ok_or(format!("lacks {key}; run `aws configure sso`"))
        };
        Ok(Some(Self {
            login: login.clone(),
            region: need(session, "sso_region")?,
            account: need(profile, "sso_account_id")?,
            role: need(profile, "sso_role_name")?,
        }))
    }

    pub async fn keys(&self, client: &Client) -> Result<AwsCredential, FetchError> {
        let token = HeaderValue::try_from(self.token(client).await?);
        let mut token = token.map_err(|_| lapsed("its token is damaged"))?;
        token.set_sensitive(true);
        let portal = endpoint::url(endpoint::configured("SSO"), "portal.sso", &self.region)?;
        let mut url = net::under(&portal, "federation/credentials");
        url.query_pairs_mut()
            .extend_pairs([("account_id", &self.account), ("role_name", &self.role)]);
        let add = |_: &_, headers: &mut HeaderMap| {
            headers.insert("x-amz-sso_bearer_token", token.clone());
        };
        let answer: Answer = parse(client.send(&Call::get(url, None), &add).await?).await?;
        Ok(answer.role_credentials.into())
    }

    async fn token(&self, client: &Client) -> Result<String, FetchError> {
        let name = hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, self.login.as_bytes()));
        let path = in_home(&format!(".aws/sso/cache/{name}.json")).unwrap_or_default();
        let text = read(&path, true).map_err(FetchError::lacks)?;
        let text = text.ok_or_else(|| lapsed("there is no login"))?;
        let mut token: CachedToken =
            serde_json::from_str(&text).map_err(|_| lapsed("its token is damaged"))?;
        // Older tools end the time with `UTC`.
        let expiry = humantime::parse_rfc3339_weak(token.expires_at.trim_end_matches("UTC"));
        let lasts = |time| expiry.as_ref().is_ok_and(|end| *end > SystemTime::now() + time);
        if !lasts(MARGIN) {
            match self.renew(client, &mut token).await {
                // If it cannot be stored, it serves all the same.
                Ok(()) => drop(store(&path, &token)),
                Err(why) if !lasts(Duration::ZERO) => return Err(why),
                Err(_) => {}
            }
        }
        Ok(token.access_token)
    }

    async fn renew(&self, client: &Client, token: &mut CachedToken) -> Result<(), FetchError> {
        let mut request = json!({ "grantType": "refresh_token" });
        for key in ["clientId", "clientSecret", "refreshToken"] {
            let value = token.rest.get(key).ok_or_else(|| lapsed("the login has run out"))?;
            request[key] = value.clone();
        }
        let oidc = endpoint::url(endpoint::configured("SSO_OIDC"), "oidc", &self.region)?;
        let body = Bytes::from(request.to_string()).into();
        let call = Call { body, ..Call::new(Method::POST, net::under(&oidc, "token")) }
            .with("content-type", "application/json");
        let renewed: RenewedToken = parse(client.send(&call, &|_, _| ()).await?).await?;
        let end = SystemTime::now() + Duration::from_secs(renewed.expires_in.into());
        token.access_token = renewed.access_token;
        token.expires_at = humantime::format_rfc3339_seconds(end).to_string();
        token.rest.extend(renewed.refresh_token.map(|new| ("refreshToken".into(), new.into())));
        Ok(())
    }
}

async fn parse<T: DeserializeOwned>(reply: reqwest::Response) -> Result<T, FetchError> {
    match reply.status().as_u16() {
        200 => serde_json::from_slice(&net::body(reply, MAX_ANSWER).await?)
            .map_err(|_| FetchError::lacks("its answer is unusable")),
        400 | 401 => Err(lapsed("the login has run out")),
        _ => Err(ErrorResponse::read(reply).await.advise("check sso_account_id and sso_role_name")),
    }
}

/// In one step, and readable only by its owner.
fn store(path: &Path, token: &CachedToken) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(&serde_json::to_vec(token)?)?;
    file.persist(path)?;
    Ok(())
}

fn lapsed(why: &str) -> FetchError {
    FetchError::lacks(format!("{why}; {ADVICE}"))
}
