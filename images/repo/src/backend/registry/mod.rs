//! An OCI registry: an image is one of its repositories, a pack a blob, and any other file a tag.
//!
//! `oci-client` is not used, because it brings its own client: one that cannot share our rules for
//! certificates, redirects, whole blobs in place of ranges, and tokens that are refused early. Each
//! call is one attempt.

mod artifact;
mod pull;
mod session;

use std::ops::Range;

use bytes::Bytes;
use derive_more::Display;
use rekindle_format::{Digest, Pack};
use reqwest::header::{CONTENT_LENGTH, LINK, LOCATION};
use reqwest::{Method, Response, Url};
use serde::Deserialize;

use self::artifact::{EMPTY_CONFIG, MANIFEST_TYPE};
pub use self::pull::ImagePull;
use self::session::Session;
use super::limits::{ListingPage, MAX_FILE_SIZE, MAX_PAGE_SIZE};
use crate::net::{self, Call, Client, Payload};
use crate::{Credentials, FetchError};

/// Room for the largest file in Base64, and a descriptor for each pack that it can name.
const MAX_MANIFEST_SIZE: u64 = 1 << 20;

#[derive(Display)]
#[display("{address}")]
pub(crate) struct Registry {
    address: String,
    /// Empty, or ends with a slash.
    prefix: String,
    session: Session,
}

#[derive(Deserialize)]
struct Listing {
    /// Must be present, and may be null.
    #[serde(alias = "repositories", deserialize_with = "Option::deserialize")]
    tags: Option<Vec<String>>,
}

impl Registry {
    /// `address` is `HOST` or `HOST/PREFIX`.
    pub fn new(
        scheme: &str,
        address: &str,
        client: Client,
        tenant: Option<&Credentials>,
    ) -> Result<Self, String> {
        let address = address.trim_end_matches('/');
        let mut parts = address.split('/');
        let host = parts.next().filter(|host| !host.is_empty()).ok_or("it has no host")?;
        if !parts.clone().all(artifact::is_component) {
            return Err("its path is not a repository's name, in lower case, without a tag".into());
        }
        Ok(Self {
            address: format!("{scheme}://{address}"),
            prefix: parts.map(|part| format!("{part}/")).collect(),
            session: Session::new(host, scheme == "oci+http", client, tenant)?,
        })
    }

    pub async fn read_file(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>, FetchError> {
        let Some(manifest) = self.manifest(path).await? else { return Ok(None) };
        match artifact::unwrap(&manifest) {
            Some(file) if file.len() as u64 > limit => Err(FetchError::too_large(limit)),
            None => Err(FetchError::lacks("its tag holds something that Rekindle did not publish")),
            file => Ok(file),
        }
    }

    pub async fn get_pack(
        &self,
        path: &str,
        range: Option<&Range<u64>>,
    ) -> Result<Option<Response>, FetchError> {
        let (name, place) = artifact::locate(path)?;
        self.send(name, &place, |url| Call::get(url, range)).await
    }

    /// See [`crate::store::Store::swap`]. Another writer can come between the look and the write.
    pub async fn swap(
        &self,
        path: &str,
        old: Option<&[u8]>,
        new: &[u8],
        packs: &[Pack],
    ) -> Result<bool, FetchError> {
        let (name, place) = artifact::locate(path)?;
        for blob in [EMPTY_CONFIG, new] {
            let body = Payload::from(Bytes::copy_from_slice(blob));
            if self.size(&format!("{name}/packs/{}", body.sha256())).await?.is_none() {
                self.put_blob(name, body).await?;
            }
        }
        let held = self.read_file(path, MAX_FILE_SIZE).await?;
        if held.as_deref() != old {
            return Ok(held.as_deref() == Some(new));
        }
        let body = Payload::from(Bytes::from(artifact::wrap(path, new, packs)));
        let put = |url| {
            Call { body: body.clone(), ..Call::new(Method::PUT, url) }
                .with("content-type", MANIFEST_TYPE)
        };
        self.send(name, &place, put).await?.map(|_| true).ok_or_else(no_repository)
    }

    pub async fn put_pack(&self, path: &str, body: Payload) -> Result<(), FetchError> {
        self.put_blob(artifact::locate(path)?.0, body).await
    }

    /// A refusal is no error, since the caller can upload the blob.
    pub async fn mount_pack(&self, path: &str, from: &str) -> Result<(), FetchError> {
        let (name, place) = artifact::locate(path)?;
        let source = format!("{}{}", self.prefix, artifact::locate(from)?.0);
        let mount = |mut url: Url| {
            let digest = place.trim_start_matches("blobs/");
            url.query_pairs_mut().append_pair("mount", digest).append_pair("from", &source);
            Call::new(Method::POST, url)
        };
        match self.send(name, "blobs/uploads/", mount).await {
            Err(away @ FetchError::Unreachable { .. }) => Err(away),
            _ => Ok(()),
        }
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>, FetchError> {
        let (name, place) = artifact::locate(path)?;
        let reply = self.send(name, &place, |url| Call::new(Method::HEAD, url)).await?;
        Ok(reply.and_then(|reply| net::header(&reply, CONTENT_LENGTH)?.parse().ok()))
    }

    /// By digest, because few registries delete by tag.
    pub async fn delete(&self, path: &str) -> Result<(), FetchError> {
        let Some(manifest) = self.manifest(path).await? else { return Ok(()) };
        let place = format!("manifests/sha256:{}", Digest::of(&manifest));
        let delete = |url| Call::new(Method::DELETE, url);
        match self.send(artifact::locate(path)?.0, &place, delete).await {
            Err(FetchError::Refused { reason }) if reason.starts_with("HTTP 405") => {
                Err(FetchError::lacks(format!("{reason}; have the registry allow deletion")))
            }
            reply => reply.map(drop),
        }
    }

    /// Blobs cannot be listed, so a folder of packs looks empty.
    pub async fn list(&self, folder: &str, from: Option<&str>) -> Result<ListingPage, FetchError> {
        let (repository, place, prefix) = match folder.split_once('/') {
            Some((_, kind)) => {
                let repository = format!("{}{}", self.prefix, artifact::locate(folder)?.0);
                (repository.clone(), format!("{repository}/tags/list"), format!("{kind}-"))
            }
            None => (self.prefix.clone(), "_catalog".to_owned(), self.prefix.clone()),
        };
        let from: Option<Url> = from.and_then(|url| url.parse().ok());
        let get = |root: &Url| Call::get(from.clone().unwrap_or(net::under(root, &place)), None);
        let reply = match self.session.send(&repository, get).await {
            Ok(Some(reply)) => reply,
            Ok(None) if from.is_some() => return Err(FetchError::away("a page of it is missing")),
            Ok(None) if !folder.is_empty() => return Ok(ListingPage::default()),
            Ok(None) => return Err(FetchError::lacks("it has no catalog; name the images")),
            Err(why @ FetchError::Refused { .. }) if folder.is_empty() => {
                return Err(FetchError::lacks(format!("{why}, or name the images")));
            }
            Err(why) => return Err(why),
        };
        let unusable = || FetchError::lacks("the reply is not a registry's listing");
        let link = net::header(&reply, LINK).filter(|link| link.contains("next")).map(|link| {
            let (target, _) =
                link.split(',').find(|link| link.contains("next"))?.split_once('>')?;
            Some(net::join(reply.url(), target.trim().strip_prefix('<')?)?.to_string())
        });
        let next = link.map(|link| link.ok_or_else(unusable)).transpose()?;
        let body = net::body(reply, MAX_PAGE_SIZE).await?;
        let Listing { tags } = serde_json::from_slice(&body).map_err(|_| unusable())?;
        let names = tags.iter().flatten().filter_map(|tag| tag.strip_prefix(&prefix));
        Ok(ListingPage { names: names.map(str::to_owned).collect(), next })
    }

    async fn manifest(&self, path: &str) -> Result<Option<Vec<u8>>, FetchError> {
        let (name, place) = artifact::locate(path)?;
        let get = |url| Call::get(url, None).with("accept", MANIFEST_TYPE);
        let Some(reply) = self.send(name, &place, get).await? else { return Ok(None) };
        net::body(reply, MAX_MANIFEST_SIZE).await.map(Some)
    }

    async fn put_blob(&self, name: &str, body: Payload) -> Result<(), FetchError> {
        let start = self.send(name, "blobs/uploads/", |url| Call::new(Method::POST, url)).await?;
        let start = start.ok_or_else(no_repository)?;
        let url = net::header(&start, LOCATION).and_then(|place| net::join(start.url(), place));
        let mut url = url.ok_or(FetchError::lacks("the registry does not say where to upload"))?;
        url.query_pairs_mut().append_pair("digest", &format!("sha256:{}", body.sha256()));
        let put = |_| {
            Call { body: body.clone(), ..Call::new(Method::PUT, url.clone()) }
                .with("content-type", "application/octet-stream")
        };
        let done = self.send(name, "", put).await?;
        done.map(drop).ok_or(FetchError::away("the registry lost the upload"))
    }

    async fn send(
        &self,
        name: &str,
        place: &str,
        call: impl Fn(Url) -> Call,
    ) -> Result<Option<Response>, FetchError> {
        let repository = format!("{}{name}", self.prefix);
        let path = format!("{repository}/{place}");
        self.session.send(&repository, |root| call(net::under(root, &path))).await
    }
}

fn no_repository() -> FetchError {
    FetchError::lacks("the registry has no such repository; create it there")
}
