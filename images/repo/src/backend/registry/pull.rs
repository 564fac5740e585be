//! Reads a container image's manifests and blobs from a registry, for a publisher. Every call
//! blocks, and nothing is verified here. A download that is cut goes on where it stopped.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use reqwest::header::{CONTENT_RANGE, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};
use tokio::runtime::Runtime;

use super::artifact::is_component;
use super::session::Session;
use crate::net::{self, Call, Client};
use crate::{FetchError, OriginOptions};

const DOCKER_HUB: &str = "docker.io";
const ATTEMPTS: u32 = 4;
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct ImagePull {
    session: Session,
    repository: String,
    reference: String,
    runtime: Runtime,
}

impl ImagePull {
    /// `image` is `[HOST/]NAME[:TAG][@DIGEST]`, as `docker pull` takes it.
    pub fn new(image: &str, options: &OriginOptions) -> io::Result<Self> {
        let (host, repository, reference) = parse(image).ok_or_else(|| {
            io::Error::other("name the image as [HOST/]NAME[:TAG][@DIGEST], with no login")
        })?;
        let client = Client::new(&options.ca_certs).map_err(io::Error::other)?;
        let session = Session::new(host, false, client, options.credentials.as_ref());
        Ok(Self {
            session: session.map_err(io::Error::other)?,
            repository,
            reference: reference.to_owned(),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// The digest that was named, or else the tag.
    pub fn reference(&self) -> &str {
        &self.reference
    }

    pub fn manifest(
        &self,
        reference: &str,
        accept: &'static str,
    ) -> io::Result<Box<dyn Read + '_>> {
        self.get(&format!("manifests/{reference}"), accept)
    }

    pub fn blob(&self, digest: &str) -> io::Result<Box<dyn Read + '_>> {
        self.get(&format!("blobs/{digest}"), "*/*")
    }

    fn get(&self, place: &str, accept: &'static str) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download {
            pull: self,
            path: format!("{}/{place}", self.repository),
            accept,
            is_by_digest: place.contains(':'),
            reply: None,
            chunk: Bytes::new(),
            received: 0,
            waited: Duration::ZERO,
            failure: None,
        }))
    }
}

struct Download<'a> {
    pull: &'a ImagePull,
    path: String,
    accept: &'static str,
    /// What a tag names may change between two requests, so it is never pieced together.
    is_by_digest: bool,
    /// With the offset of its next byte.
    reply: Option<(Response, u64)>,
    chunk: Bytes,
    received: u64,
    waited: Duration,
    /// Repeated at each later read, so that it is not taken for the end.
    failure: Option<FetchError>,
}

impl Download<'_> {
    /// The next new bytes, or none at the end.
    fn next_chunk(&mut self) -> Result<Bytes, FetchError> {
        let mut failures = 0;
        loop {
            let may_repeat = failures + 1 < ATTEMPTS && (self.is_by_digest || self.received == 0);
            match self.pull.runtime.block_on(self.attempt()) {
                Err(FetchError::Unreachable { retry_after, .. }) if may_repeat => {
                    self.reply = None;
                    let pause = retry_after.unwrap_or(FIRST_BACK_OFF * (1 << failures));
                    std::thread::sleep(pause.min(LONGEST_PAUSE));
                    failures += 1;
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&mut self) -> Result<Bytes, FetchError> {
        let open = match self.reply.take() {
            Some(open) => open,
            None => self.request().await?,
        };
        let (reply, offset) = self.reply.insert(open);
        loop {
            if self.waited > net::time_limit(self.received) {
                return Err(FetchError::lacks("it sends too slowly; try again"));
            }
            let start = Instant::now();
            let Some(mut chunk) = net::chunk(reply).await? else { return Ok(Bytes::new()) };
            self.waited += start.elapsed();
            let repeated = (self.received - *offset).min(chunk.len() as u64);
            *offset += chunk.len() as u64;
            chunk.advance(repeated as usize);
            self.received += chunk.len() as u64;
            if !chunk.is_empty() {
                return Ok(chunk);
            }
        }
    }

    /// A reply with what is still lacking, and the offset at which it starts.
    async fn request(&self) -> Result<(Response, u64), FetchError> {
        let rest = HeaderValue::try_from(format!("bytes={}-", self.received)).ok();
        let rest = rest.filter(|_| self.received > 0);
        let call = |root: &_| {
            let mut call =
                Call::get(net::under(root, &self.path), None).with("accept", self.accept);
            call.headers.extend(rest.clone().map(|range| (RANGE, range)));
            call
        };
        let reply = self.pull.session.send(&self.pull.repository, call).await?;
        let reply =
            reply.ok_or(FetchError::lacks("it does not have it; check the name and tag"))?;
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            return Ok((reply, 0));
        }
        let range = net::header(&reply, CONTENT_RANGE).and_then(|it| it.strip_prefix("bytes "));
        match range.and_then(|range| range.split_once('-')?.0.parse().ok()) {
            Some(start) if start <= self.received => Ok((reply, start)),
            _ => Err(FetchError::lacks("it sent another range than was asked for")),
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() && self.failure.is_none() {
            match self.next_chunk() {
                Ok(chunk) => self.chunk = chunk,
                Err(why) => self.failure = Some(why),
            }
        }
        if let Some(why) = &self.failure {
            return Err(failed(why.clone()));
        }
        let count = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

fn failed(why: FetchError) -> io::Error {
    io::Error::other(why.about("the registry"))
}

/// The host, the repository, and the digest or tag.
fn parse(image: &str) -> Option<(&str, String, &str)> {
    let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
    let (host, rest) =
        image.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, image));
    let (tagged, digest) = rest.split_once('@').map_or((rest, None), |(a, b)| (a, Some(b)));
    let (name, tag) = tagged.split_once(':').unwrap_or((tagged, "latest"));
    let is_made_of = |text: &str, marks: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    // Anything else after the @ would be taken for a tag, and go unchecked.
    let is_digest = |digest: &str| {
        let parts = digest.split_once(':').map(|(name, hex)| (name, hex.len()));
        matches!(parts, Some(("sha256", 64) | ("sha512", 128)))
            && digest[7..].bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_valid = !host.contains(['@', '?', '#'])
        && name.split('/').all(is_component)
        && is_made_of(tag, "._-")
        && digest.is_none_or(is_digest);
    let library = if host == DOCKER_HUB && !name.contains('/') { "library/" } else { "" };
    is_valid.then(|| (host, format!("{library}{name}"), digest.unwrap_or(tag)))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn references_mean_what_they_do_to_docker() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (image, host, repository, reference) in [
            ("debian", "docker.io", "library/debian", "latest"),
            ("team/app:1.2", "docker.io", "team/app", "1.2"),
            ("localhost:5000/app", "localhost:5000", "app", "latest"),
            (&format!("ghcr.io/a/b:v1@{digest}"), "ghcr.io", "a/b", &digest),
        ] {
            assert_eq!(parse(image), Some((host, repository.to_owned(), reference)));
        }
        for image in ["", "App", "a.b/c:", "a.b/../c", "a.b/c:d/e", "me:pw@a.b/c", "a.b/c@latest"] {
            assert_eq!(parse(image), None, "{image}");
        }
    }
}
