//! An S3-compatible bucket: a repository's paths are keys under a prefix.
//!
//! `object_store` signs the requests. They are made here, because its own client refuses a whole
//! file in place of a range, holds an upload in memory, and quotes replies in its errors, and S3's
//! replies quote the session token. Each call is one attempt.

use derive_more::Display;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_LENGTH, ETAG, HeaderMap, IF_MATCH};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;

use super::limits::{ListingPage, MAX_FILE_SIZE, MAX_PAGE_SIZE};
use crate::credentials::aws::{self, Account, Keys};
use crate::net::{self, Call, Client, ErrorResponse, Payload};
use crate::{Credentials, FetchError};

/// What a signature wants encoded in a key.
const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'/');

#[derive(Display)]
#[display("{}", format!("s3://{name}/{prefix}").trim_end_matches('/'))]
pub(crate) struct Bucket {
    name: String,
    /// Empty, or ends with a slash.
    prefix: String,
    root: Url,
    account: Account,
    client: Client,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Listing {
    /// Tells a listing from any other page of XML or HTML.
    is_truncated: Option<bool>,
    next_continuation_token: Option<String>,
    contents: Vec<ListedKey>,
    common_prefixes: Vec<ListedKey>,
}

#[derive(Deserialize)]
struct ListedKey {
    #[serde(rename = "Key", alias = "Prefix")]
    key: String,
}

impl Bucket {
    /// `address` is `BUCKET` or `BUCKET/PREFIX`.
    pub fn new(
        address: &str,
        client: Client,
        tenant: Option<&Credentials>,
    ) -> Result<Self, String> {
        let (name, prefix) = address.split_once('/').unwrap_or((address, ""));
        let account = Account::new(tenant);
        let region = &account.region;
        // Both become part of a host's name.
        let is_label = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        };
        if !is_label(name) || !is_label(region) {
            return Err("the name of its bucket or its region is not valid".to_owned());
        }
        let folders = prefix.split('/').filter(|folder| !folder.is_empty());
        if folders.clone().any(|folder| matches!(folder, "." | "..")) {
            return Err("its prefix holds . or ..".to_owned());
        }
        let domain = aws::domain(region);
        let root = match &account.endpoint {
            Some(endpoint) => format!("{}/{name}", endpoint.trim_end_matches('/')),
            // Amazon's certificates cover one label.
            None if name.contains(['.', '_']) => format!("https://s3.{region}.{domain}/{name}"),
            None => format!("https://{name}.s3.{region}.{domain}"),
        };
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
        let root = root.parse().ok().filter(is_http).ok_or("the S3 endpoint is no HTTP URL")?;
        let prefix = folders.map(|folder| format!("{folder}/")).collect();
        Ok(Self { name: name.to_owned(), prefix, root, account, client })
    }

    pub fn url(&self, path: &str) -> Url {
        net::under(&self.root, &format!("{}{path}", utf8_percent_encode(&self.prefix, RESERVED)))
    }

    /// A successful reply, or `None` if there is no such key.
    pub async fn send(&self, call: &Call) -> Result<Option<Response>, FetchError> {
        let mut keys = self.account.keys(&self.client, None).await?;
        let mut may_renew = true;
        loop {
            let sign = |url: &Url, headers: &mut _| _ = self.sign(call, &keys, url, headers);
            let reply = self.client.send(call, &sign).await?;
            if reply.status().is_success() {
                return Ok(Some(reply));
            }
            if let Some(region) = net::header(&reply, "x-amz-bucket-region")
                && region != self.account.region
                && matches!(reply.status().as_u16(), 301 | 400)
            {
                let why = format!("the bucket is in {region:.30}; make that the AWS region");
                return Err(FetchError::lacks(why));
            }
            let refusal = ErrorResponse::read(reply).await;
            match refusal.status {
                StatusCode::NOT_FOUND if !refusal.is("NoSuchBucket") => return Ok(None),
                StatusCode::CONFLICT | StatusCode::PRECONDITION_FAILED => {
                    return Err(FetchError::away("another writer changed it"));
                }
                StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
                    if may_renew =>
                {
                    let renewed = self.account.keys(&self.client, Some(&keys)).await?;
                    if renewed != keys {
                        (keys, may_renew) = (renewed, false);
                        continue;
                    }
                }
                _ => {}
            }
            return Err(refusal.advise(match keys {
                Some(_) => "check the AWS keys and what they may do",
                None => "no AWS keys were found; give some",
            }));
        }
    }

    fn sign(&self, call: &Call, keys: &Keys, url: &Url, headers: &mut HeaderMap) -> Option<()> {
        headers.extend(aws::signature(keys.as_ref()?, ("s3", &self.account.region), call, url)?);
        Some(())
    }

    /// See [`crate::store::Store::swap`]. Losing a race asks for another attempt, which tells.
    pub async fn swap(
        &self,
        path: &str,
        old: Option<&[u8]>,
        new: Payload,
    ) -> Result<bool, FetchError> {
        let mut put = Call { body: new, ..Call::new(Method::PUT, self.url(path)) };
        match self.send(&Call::get(self.url(path), None)).await? {
            None if old.is_some() => return Ok(false),
            None => put = put.with("if-none-match", "*"),
            Some(reply) => {
                let tag = reply.headers().get(ETAG).cloned();
                let held = net::body(reply, MAX_FILE_SIZE).await?;
                if old != Some(&held) {
                    return Ok(rekindle_format::Digest::of(&held) == put.body.sha256());
                }
                put.headers.insert(IF_MATCH, tag.ok_or(FetchError::lacks("it has no ETag"))?);
            }
        }
        // A CDN in front of the bucket must not hold on to a channel.
        Ok(self.send(&put.with("cache-control", "no-cache")).await?.is_some())
    }

    pub async fn put_pack(&self, path: &str, body: Payload) -> Result<(), FetchError> {
        let put = Call { body, ..Call::new(Method::PUT, self.url(path)) };
        let put = put.with("cache-control", "max-age=31536000, immutable");
        self.send(&put).await?.map(drop).ok_or(FetchError::lacks("there is no such bucket"))
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>, FetchError> {
        let reply = self.send(&Call::new(Method::HEAD, self.url(path))).await?;
        Ok(reply.and_then(|reply| net::header(&reply, CONTENT_LENGTH)?.parse().ok()))
    }

    pub async fn delete(&self, path: &str) -> Result<(), FetchError> {
        self.send(&Call::new(Method::DELETE, self.url(path))).await.map(drop)
    }

    pub async fn list(&self, folder: &str, from: Option<&str>) -> Result<ListingPage, FetchError> {
        let slash = if folder.is_empty() { "" } else { "/" };
        let prefix = format!("{}{folder}{slash}", self.prefix);
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let from = from.map(|token| format!("&continuation-token={}", encode(token)));
        let mut url = self.root.clone();
        let from = from.unwrap_or_default();
        url.set_query(Some(&format!("list-type=2&delimiter=%2F&prefix={}{from}", encode(&prefix))));
        let reply = self.send(&Call::get(url, None)).await?;
        let reply = reply.ok_or(FetchError::lacks("there is no such bucket"))?;
        let body = net::body(reply, MAX_PAGE_SIZE).await?;
        let listing: Listing = quick_xml::de::from_reader(&body[..]).unwrap_or_default();
        // To take part of a listing for all of it would let a prune delete what is in use.
        let next = match (listing.is_truncated, listing.next_continuation_token) {
            (Some(false), _) => None,
            (Some(true), Some(token)) => Some(token),
            _ => return Err(FetchError::lacks("the reply is not an S3 listing")),
        };
        let name = |listed: &ListedKey| {
            Some(listed.key.strip_prefix(&prefix)?.trim_end_matches('/').to_owned())
        };
        let names = listing.contents.iter().chain(&listing.common_prefixes).filter_map(name);
        Ok(ListingPage { names: names.collect(), next })
    }
}
