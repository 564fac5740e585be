//! The origins that speak HTTP. They differ in how a path becomes a URL, and in their credentials.

mod bucket;
mod limits;
mod registry;

use std::ops::Range;

use derive_more::Display;
use percent_encoding::percent_decode_str;
use reqwest::header::{AUTHORIZATION, CONTENT_ENCODING, HeaderValue};
use reqwest::{Response, StatusCode, Url};

pub(crate) use self::bucket::Bucket;
pub(crate) use self::limits::{MAX_FILE_SIZE, MAX_PAGE_SIZE};
pub use self::registry::ImagePull;
pub(crate) use self::registry::Registry;
use crate::net::{self, Call, Client};
use crate::{Credentials, FetchError, OriginError};

#[derive(Display)]
pub(crate) enum Server {
    Web(Web),
    Bucket(Bucket),
    Registry(Registry),
}

impl Server {
    pub fn new(
        scheme: &str,
        address: &str,
        client: Client,
        tenant: Option<&Credentials>,
    ) -> Result<Self, OriginError> {
        let rest = address.split_once("://").map_or(address, |(_, rest)| rest);
        match scheme {
            "http" | "https" => Web::new(address, client).map(Self::Web),
            "s3" | "oci" | "oci+http" if rest.contains(['@', '?', '#']) => {
                Err("it can hold neither credentials nor a query".to_owned())
            }
            "s3" => Bucket::new(rest, client, tenant).map(Self::Bucket),
            "oci" | "oci+http" => Registry::new(scheme, rest, client, tenant).map(Self::Registry),
            other => Err(format!("{other}:// is not supported")),
        }
        .map_err(|why| OriginError::address(address, why))
    }

    /// `None` if there is no such file.
    pub async fn read_file(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>, FetchError> {
        if let Self::Registry(registry) = self {
            return registry.read_file(path, limit).await;
        }
        let Some(reply) = self.get(path, None).await? else { return Ok(None) };
        if reply.status() != StatusCode::OK {
            return Err(FetchError::lacks(format!("HTTP {}", reply.status())));
        }
        if let Some(complaint) = compression(&reply) {
            return Err(FetchError::lacks(complaint));
        }
        net::body(reply, limit).await.map(Some)
    }

    /// A successful reply, or `None` if there is no such file.
    pub async fn get(
        &self,
        path: &str,
        range: Option<&Range<u64>>,
    ) -> Result<Option<Response>, FetchError> {
        match self {
            Self::Web(web) => web.send(&Call::get(net::under(&web.base, path), range)).await,
            Self::Bucket(bucket) => bucket.send(&Call::get(bucket.url(path), range)).await,
            Self::Registry(registry) => registry.get_pack(path, range).await,
        }
    }
}

/// A complaint, if the body is said to be other than the file's own bytes.
pub(crate) fn compression(reply: &Response) -> Option<String> {
    let coding = net::header(reply, CONTENT_ENCODING).filter(|coding| *coding != "identity")?;
    Some(format!("the server compressed it ({coding:.20}); turn that off"))
}

#[derive(Display)]
#[display("{}{}", base.origin().ascii_serialization(), base.path().trim_end_matches('/'))]
pub(crate) struct Web {
    /// Without the login that the address may have held.
    base: Url,
    login: Option<HeaderValue>,
    client: Client,
}

impl Web {
    fn new(address: &str, client: Client) -> Result<Self, String> {
        let mut base: Url = address.parse().map_err(|why| format!("{why}"))?;
        let [user, password] = [base.username(), base.password().unwrap_or_default()]
            .map(|text| Vec::from_iter(percent_decode_str(text)));
        let login = net::basic(&user, &password).filter(|_| user.len() + password.len() > 0);
        base.set_username("").and(base.set_password(None)).map_err(|()| "it has no host")?;
        Ok(Self { base, login, client })
    }

    async fn send(&self, call: &Call) -> Result<Option<Response>, FetchError> {
        let login = || self.login.clone().map(|login| (AUTHORIZATION, login));
        let reply = self.client.send(call, &|_, headers| headers.extend(login())).await?;
        net::found(reply, "check the login or the token in the origin's URL").await
    }
}
