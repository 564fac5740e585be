//! Sends requests to a registry, and answers its challenges with a password or a token.
//!
//! A token is used until the registry refuses it; then one request fetches the next for all. Only
//! the registry itself can say where the login goes, and never from TLS to plain HTTP.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http_auth::{ChallengeParser, ChallengeRef};
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;

use crate::credentials::{RegistryLogin, registry_login};
use crate::net::{self, Call, Client, ErrorResponse, tls};
use crate::{Credentials, FetchError};

/// A token may run out between being fetched and being used.
const MAX_CHALLENGES: usize = 3;
const MAX_GRANTS: usize = 256;
const MAX_TOKEN_REPLY: u64 = 64 << 10;

/// A repository, and the kind of access: registries issue a token for each.
type Scope = (String, Method);
type AuthHeader = Option<HeaderValue>;

pub(super) struct Session {
    /// With its port, as Docker's configuration names it.
    host: String,
    secure_root: Url,
    plain_root: Url,
    is_plain: AtomicBool,
    tenant: Option<Credentials>,
    /// What to do if access is denied.
    advice: String,
    client: Client,
    grants: Mutex<HashMap<Scope, HeaderValue>>,
    renewing: tokio::sync::Mutex<()>,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Session {
    pub fn new(
        host: &str,
        is_plain: bool,
        client: Client,
        tenant: Option<&Credentials>,
    ) -> Result<Self, String> {
        let server = if host == "docker.io" { "registry-1.docker.io" } else { host };
        let root =
            |scheme| format!("{scheme}://{server}/v2").parse().map_err(|why| format!("{why}"));
        Ok(Self {
            host: host.to_owned(),
            secure_root: root("https")?,
            plain_root: root("http")?,
            is_plain: is_plain.into(),
            tenant: tenant.cloned(),
            advice: match tenant {
                Some(_) => format!("check the login for {host} in docker_config"),
                None => format!("run `docker login {host}` as a user who has access"),
            },
            client,
            grants: Mutex::default(),
            renewing: Default::default(),
        })
    }

    pub fn root(&self) -> &Url {
        if self.is_plain.load(Relaxed) { &self.plain_root } else { &self.secure_root }
    }

    /// A successful reply, or `None` if there is no such thing. `call` is given the API's root.
    pub async fn send(
        &self,
        repository: &str,
        call: impl Fn(&Url) -> Call,
    ) -> Result<Option<Response>, FetchError> {
        let root = self.root();
        match self.exchange(repository, root, call(root)).await {
            // Like Docker, and only where nothing can listen in.
            Err(FetchError::Refused { reason }) if reason.starts_with(tls::NOT_SPOKEN) => {
                if !net::is_loopback(root) {
                    return Err(FetchError::lacks(format!("{}; try oci+http://", tls::NOT_SPOKEN)));
                }
                self.is_plain.store(true, Relaxed);
                self.exchange(repository, self.root(), call(self.root())).await
            }
            reply => reply,
        }
    }

    async fn exchange(
        &self,
        repository: &str,
        root: &Url,
        call: Call,
    ) -> Result<Option<Response>, FetchError> {
        let access = match call.method {
            Method::DELETE => Method::DELETE,
            _ if call.is_read() => Method::GET,
            _ => Method::PUT,
        };
        let scope = (repository.to_owned(), access);
        let is_home = |url: &Url| url.origin() == root.origin();
        let mut grant = self.grants.lock().get(&scope).cloned();
        let mut challenges = 0;
        let reply = loop {
            // An upload, or the next page of a list, may be on another host.
            let header = grant.as_ref().filter(|_| is_home(&call.url));
            let header = || header.map(|value| (AUTHORIZATION, value.clone()));
            let reply = self.client.send(&call, &|_, headers| headers.extend(header())).await?;
            let is_challenge = reply.status() == StatusCode::UNAUTHORIZED && is_home(reply.url());
            if !is_challenge || challenges == MAX_CHALLENGES {
                break reply;
            }
            challenges += 1;
            match self.renew(&scope, &grant, &reply).await? {
                renewed if renewed.is_none() || renewed == grant => break reply,
                renewed => grant = renewed,
            }
        };
        net::found(reply, &self.advice).await
    }

    async fn renew(
        &self,
        scope: &Scope,
        refused: &AuthHeader,
        reply: &Response,
    ) -> Result<AuthHeader, FetchError> {
        let _alone = self.renewing.lock().await;
        let current = self.grants.lock().get(scope).cloned();
        if current.is_some() && current != *refused {
            return Ok(current);
        }
        let tenant = self.tenant.clone();
        let host = self.host.clone();
        let login = tokio::task::spawn_blocking(move || registry_login(tenant.as_ref(), &host));
        let login = login.await.map_err(FetchError::away)?.map_err(FetchError::lacks)?;

        let headers = reply.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| header.to_str().ok())
            .flat_map(|header| ChallengeParser::new(header).map_while(Result::ok))
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let grant = match bearer {
            Some(challenge) => {
                let token = self.fetch_token(reply.url(), &challenge, login.as_ref()).await;
                Some(token.map_err(|why| why.about("the registry's token service"))?)
            }
            None => password(login.as_ref()),
        };
        let mut grants = self.grants.lock();
        if grants.len() >= MAX_GRANTS {
            grants.clear();
        }
        grants.extend(grant.clone().map(|grant| (scope.clone(), grant)));
        Ok(grant)
    }

    async fn fetch_token(
        &self,
        registry: &Url,
        challenge: &ChallengeRef<'_>,
        login: Option<&RegistryLogin>,
    ) -> Result<HeaderValue, FetchError> {
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| net::join(registry, &realm));
        let realm = realm.ok_or(FetchError::lacks("the registry does not say where it is"))?;
        if (registry.scheme(), realm.scheme()) == ("https", "http") {
            return Err(FetchError::lacks("it has no TLS, so the login is not sent to it"));
        }
        let mut query = realm.clone();
        query.query_pairs_mut().extend_pairs(parameter("service").map(|name| ("service", name)));
        let scopes = parameter("scope").unwrap_or_default();
        let call = match login {
            Some(RegistryLogin::IdentityToken(token)) => {
                query.query_pairs_mut().extend_pairs([
                    ("scope", scopes.as_str()),
                    ("client_id", "rekindle"),
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                ]);
                let form = bytes::Bytes::from(query.query().unwrap_or_default().to_owned());
                Call { body: form.into(), ..Call::new(Method::POST, realm) }
                    .with("content-type", "application/x-www-form-urlencoded")
            }
            _ => {
                let scopes = scopes.split_whitespace().map(|scope| ("scope", scope));
                query.query_pairs_mut().extend_pairs(scopes);
                Call::get(query, None)
            }
        };
        let header = || password(login).map(|value| (AUTHORIZATION, value));
        let reply = self.client.send(&call, &|_, headers| headers.extend(header())).await?;
        if !reply.status().is_success() {
            return Err(ErrorResponse::read(reply).await.advise(&self.advice));
        }
        let token = serde_json::from_slice(&net::body(reply, MAX_TOKEN_REPLY).await?).ok();
        token
            .and_then(|Token { token, access_token }| token.or(access_token))
            .and_then(|token| net::authorization("Bearer", &token))
            .ok_or(FetchError::lacks("its reply holds no token"))
    }
}

fn password(login: Option<&RegistryLogin>) -> Option<HeaderValue> {
    let RegistryLogin::Password { user, password } = login? else { return None };
    net::basic(user.as_bytes(), password.as_bytes())
}
