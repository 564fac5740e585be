//! Sends requests to a registry, and answers its challenges with a password or a token.
//!
//! A token is used until the registry refuses it, with 401 or 403; then one request fetches the next
//! for all. Only the registry itself can say where the login goes, and never from TLS to plain HTTP.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http_auth::ChallengeParser;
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
const TOKEN_SERVICE: &str = "the registry's token service";

/// A repository, and the kind of access: registries issue a token for each.
type Scope = (String, Method);

/// What the registry last asked for, and what it was given.
#[derive(Clone, Default)]
struct Grant {
    /// `None` if it takes the password itself.
    service: Option<TokenService>,
    header: Option<HeaderValue>,
    /// Why no login could be looked up. That matters only if the registry turns out to need one.
    login_failure: Option<String>,
}

#[derive(Clone)]
struct TokenService {
    realm: Url,
    name: Option<String>,
    scopes: String,
}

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
    grants: Mutex<HashMap<Scope, Grant>>,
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
    /// For the catalog, `repository` is the prefix that matters: empty, or with a slash at its end.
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
        let mut grant = self.grants.lock().get(&scope).cloned().unwrap_or_default();
        let mut challenges = 0;
        let reply = loop {
            // An upload, or the next page of a list, may be on another host.
            let header = grant.header.as_ref().filter(|_| is_home(&call.url));
            let header = || header.map(|value| (AUTHORIZATION, value.clone()));
            let reply = self.client.send(&call, &|_, headers| headers.extend(header())).await?;
            let service = match reply.status() {
                _ if !is_home(reply.url()) || challenges == MAX_CHALLENGES => break reply,
                StatusCode::UNAUTHORIZED => TokenService::named_by(&reply, &scope)?,
                // Some registries say so, with no challenge, when a login has run out.
                StatusCode::FORBIDDEN if challenges == 0 && grant.header.is_some() => {
                    grant.service.clone()
                }
                _ => break reply,
            };
            challenges += 1;
            let refused = grant.header.take();
            grant = self.renew(&scope, &refused, service).await?;
            if grant.header.is_none() || grant.header == refused {
                break reply;
            }
        };
        net::found(reply, grant.login_failure.as_ref().unwrap_or(&self.advice)).await
    }

    async fn renew(
        &self,
        scope: &Scope,
        refused: &Option<HeaderValue>,
        service: Option<TokenService>,
    ) -> Result<Grant, FetchError> {
        let _alone = self.renewing.lock().await;
        let current = self.grants.lock().get(scope).cloned();
        if let Some(current) = current.filter(|it| it.header.is_some() && it.header != *refused) {
            return Ok(current);
        }
        let tenant = self.tenant.clone();
        let repository = format!("{}/{}", self.host, scope.0);
        let login = move || registry_login(tenant.as_ref(), &repository);
        let login = tokio::task::spawn_blocking(login).await.map_err(FetchError::away)?;
        let login_failure = login.as_ref().err().cloned();
        let login = login.unwrap_or_default();
        let header = match &service {
            Some(service) => {
                let advice = login_failure.as_ref().unwrap_or(&self.advice);
                let token = service.fetch(&self.client, login.as_ref(), advice).await;
                Some(token.map_err(|why| why.about(TOKEN_SERVICE))?)
            }
            None => password(login.as_ref()),
        };
        let grant = Grant { service, header, login_failure };
        let mut grants = self.grants.lock();
        if grants.len() >= MAX_GRANTS {
            grants.clear();
        }
        grants.insert(scope.clone(), grant.clone());
        Ok(grant)
    }
}

impl TokenService {
    /// `None` if the reply has no challenge for a token.
    fn named_by(reply: &Response, scope: &Scope) -> Result<Option<Self>, FetchError> {
        let headers = reply.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| header.to_str().ok())
            .flat_map(|header| ChallengeParser::new(header).map_while(Result::ok))
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(challenge) = bearer else { return Ok(None) };
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped()).filter(|value| !value.is_empty())
        };
        let refuse = |why| FetchError::lacks(why).about(TOKEN_SERVICE);
        let realm = parameter("realm").and_then(|realm| net::join(reply.url(), &realm));
        let realm = realm.ok_or_else(|| refuse("the registry does not say where it is"))?;
        if (reply.url().scheme(), realm.scheme()) == ("https", "http") {
            return Err(refuse("it has no TLS, so the login is not sent to it"));
        }
        let scopes = parameter("scope").unwrap_or_else(|| match scope {
            (prefix, _) if prefix.is_empty() || prefix.ends_with('/') => {
                "registry:catalog:*".into()
            }
            (repository, Method::GET) => format!("repository:{repository}:pull"),
            (repository, Method::DELETE) => format!("repository:{repository}:delete"),
            (repository, _) => format!("repository:{repository}:pull,push"),
        });
        Ok(Some(Self { realm, name: parameter("service"), scopes }))
    }

    /// `advice` is for the case that access is denied.
    async fn fetch(
        &self,
        client: &Client,
        login: Option<&RegistryLogin>,
        advice: &str,
    ) -> Result<HeaderValue, FetchError> {
        let mut query = self.realm.clone();
        query.query_pairs_mut().extend_pairs(self.name.iter().map(|name| ("service", name)));
        let call = match login {
            Some(RegistryLogin::IdentityToken(token)) => {
                query.query_pairs_mut().extend_pairs([
                    ("scope", self.scopes.as_str()),
                    ("client_id", "rekindle"),
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                ]);
                let form = bytes::Bytes::from(query.query().unwrap_or_default().to_owned());
                Call { body: form.into(), ..Call::new(Method::POST, self.realm.clone()) }
                    .with("content-type", "application/x-www-form-urlencoded")
            }
            _ => {
                let scopes = self.scopes.split_whitespace().map(|scope| ("scope", scope));
                query.query_pairs_mut().extend_pairs(scopes);
                Call::get(query, None)
            }
        };
        let header = || password(login).map(|value| (AUTHORIZATION, value));
        let reply = client.send(&call, &|_, headers| headers.extend(header())).await?;
        if !reply.status().is_success() {
            return Err(ErrorResponse::read(reply).await.advise(advice));
        }
        let token = serde_json::from_slice(&net::body(reply, MAX_TOKEN_REPLY).await?).ok();
        token
            .and_then(|Token { token, access_token }| {
                token.filter(|it| !it.is_empty()).or(access_token)
            })
            .and_then(|token| net::authorization("Bearer", &token))
            .ok_or(FetchError::lacks("its reply holds no token"))
    }
}

fn password(login: Option<&RegistryLogin>) -> Option<HeaderValue> {
    let RegistryLogin::Password { user, password } = login? else { return None };
    net::basic(user.as_bytes(), password.as_bytes())
}
