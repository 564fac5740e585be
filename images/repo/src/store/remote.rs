//! A repository in a bucket or a registry. Every attempt has a deadline, and is safe to repeat; one
//! that meets passing trouble is repeated a few times.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use derive_more::Display;
use rekindle_format::{Digest, ImageName, Pack, layout};
use tokio::runtime::Runtime;

use super::Store;
use crate::backend::{Bucket, MAX_FILE_SIZE, MAX_PAGE_SIZE, Registry, Server};
use crate::error::{RepositoryError, Result};
use crate::net::{self, Payload, READ_TIMEOUT, UPLOAD_TIMEOUT, time_limit};
use crate::{FetchError, Origin, OriginError, StagedPack};

const ATTEMPTS: u32 = 6;
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// For a look and a small write.
const SWAP_TIME: Duration = Duration::from_secs(20);
/// How long a change that rests on the lock alone is tried, so that it cannot outlast the lock.
const SHORT_DEADLINE: Duration = Duration::from_secs(4);
const MAX_PAGES: usize = 10_000;
const MAX_LISTED_BYTES: usize = 64 << 20;

#[derive(Clone, Display)]
#[display("{origin}")]
pub(crate) struct Remote {
    origin: Origin,
    runtime: Arc<Runtime>,
    deadline: Option<Instant>,
}

enum Kind<'a> {
    Bucket(&'a Bucket),
    Registry(&'a Registry),
}

impl Remote {
    /// `origin` is a bucket or a registry.
    pub fn new(origin: Origin) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(|why| OriginError::Client(why.to_string()))?.into();
        Ok(Self { origin, runtime, deadline: None })
    }

    /// Whether no writer can come between the look and the write of a swap.
    pub fn swaps_atomically(&self) -> bool {
        matches!(self.kind(), Kind::Bucket(_))
    }

    /// The same store, for one call that is soon given up.
    pub fn with_short_deadline(&self) -> Self {
        Self { deadline: Some(Instant::now() + SHORT_DEADLINE), ..self.clone() }
    }

    /// A mark is a blob that nothing names. Once set it cannot be replaced, and it goes when the
    /// registry collects its garbage.
    pub fn has_mark(&self, name: &ImageName, text: &str) -> Result<bool> {
        Ok(self.size(&self.mark(name, text).0)?.is_some())
    }

    pub fn set_mark(&self, name: &ImageName, text: &str) -> Result<()> {
        let (path, blob) = self.mark(name, text);
        self.upload(&path, &blob, SWAP_TIME)
    }

    fn mark(&self, name: &ImageName, text: &str) -> (String, Payload) {
        // Some registries show a blob in all of their repositories, and a host has many names.
        let address = format!("{self}/{name}");
        let repository = address.splitn(4, '/').last().unwrap_or_default();
        let blob = format!("rekindle-mark 1\n{repository} {text}\n");
        (layout::pack(name, &Digest::of(blob.as_bytes())), Bytes::from(blob).into())
    }

    fn upload(&self, path: &str, body: &Payload, limit: Duration) -> Result<()> {
        self.run(("write", path), limit, async || match self.kind() {
            Kind::Bucket(bucket) => bucket.put_pack(path, body.clone()).await,
            Kind::Registry(registry) => registry.put_pack(path, body.clone()).await,
        })
    }

    fn server(&self) -> &Server {
        self.origin.server().expect("`new` takes no folder")
    }

    fn kind(&self) -> Kind<'_> {
        match self.server() {
            Server::Bucket(bucket) => Kind::Bucket(bucket),
            Server::Registry(registry) => Kind::Registry(registry),
            Server::Web(_) => unreachable!("`new` takes no web server"),
        }
    }

    fn run<T>(
        &self,
        (action, path): (&'static str, &str),
        limit: Duration,
        attempt: impl AsyncFn() -> std::result::Result<T, FetchError>,
    ) -> Result<T> {
        let mut failures = 0;
        let cause = loop {
            let error = match self.runtime.block_on(net::within(limit, attempt())) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let FetchError::Unreachable { retry_after, .. } = &error else { break error };
            let back_off = (FIRST_BACK_OFF * (1 << failures)).mul_f32(0.5 + fastrand::f32() / 2.0);
            let pause = back_off.max(retry_after.unwrap_or_default());
            failures += 1;
            let is_late = self.deadline.is_some_and(|end| Instant::now() + pause > end);
            if failures == ATTEMPTS || pause > LONGEST_PAUSE || is_late {
                break error;
            }
            thread::sleep(pause);
        };
        Err(RepositoryError::Remote { action, cause: cause.about(&format!("{self}/{path}")) })
    }
}

impl Store for Remote {
    fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let read = async || self.server().read_file(path, MAX_FILE_SIZE).await;
        self.run(("read", path), time_limit(MAX_FILE_SIZE), read)
    }

    fn read_range(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>> {
        // The origin has its own deadline, and names the file.
        let read = async || self.origin.read_range(path, range.clone()).await;
        self.run(("read from", ""), Duration::MAX, read).map(Vec::from)
    }

    fn size(&self, path: &str) -> Result<Option<u64>> {
        self.run(("read", path), READ_TIMEOUT, async || match self.kind() {
            Kind::Bucket(bucket) => bucket.size(path).await,
            Kind::Registry(registry) => registry.size(path).await,
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut bytes = 0;
        let mut next = None::<String>;
        for _ in 0..MAX_PAGES {
            let list = async || match self.kind() {
                Kind::Bucket(bucket) => bucket.list(folder, next.as_deref()).await,
                Kind::Registry(registry) => registry.list(folder, next.as_deref()).await,
            };
            let page = self.run(("list", folder), time_limit(MAX_PAGE_SIZE), list)?;
            bytes += page.names.iter().map(|name| size_of::<String>() + name.len()).sum::<usize>();
            names.extend(page.names);
            match page.next {
                None => return Ok(names),
                same if same == next || bytes > MAX_LISTED_BYTES => break,
                other => next = other,
            }
        }
        let cause =
            FetchError::lacks("the listing does not end").about(&format!("{self}/{folder}"));
        Err(RepositoryError::Remote { action: "list", cause })
    }

    fn swap(&self, path: &str, old: Option<&[u8]>, new: &[u8], packs: &[Pack]) -> Result<bool> {
        self.run(("write", path), SWAP_TIME, async || match self.kind() {
            Kind::Bucket(bucket) => {
                bucket.swap(path, old, Bytes::copy_from_slice(new).into()).await
            }
            Kind::Registry(registry) => registry.swap(path, old, new, packs).await,
        })
    }

    /// The server checks the digest of what it takes, so a pack of the right size is the right one.
    fn put_pack(&self, path: &str, staged: StagedPack) -> Result<()> {
        match self.size(path)? == Some(staged.pack().size) {
            true => Ok(()),
            false => self.replace_pack(path, staged),
        }
    }

    fn replace_pack(&self, path: &str, staged: StagedPack) -> Result<()> {
        let pack = staged.pack();
        let body = Payload::Pack(pack.clone(), staged.file.into());
        self.upload(path, &body, UPLOAD_TIMEOUT + time_limit(pack.size))
    }

    fn delete(&self, path: &str) -> Result<()> {
        self.with_short_deadline().run(("delete", path), READ_TIMEOUT, async || match self.kind() {
            Kind::Bucket(bucket) => bucket.delete(path).await,
            Kind::Registry(registry) => registry.delete(path).await,
        })
    }

    fn mount_pack(&self, path: &str, from: &str) -> Result<()> {
        self.run(("write", path), SWAP_TIME, async || match self.kind() {
            Kind::Bucket(_) => Ok(()),
            Kind::Registry(registry) => registry.mount_pack(path, from).await,
        })
    }

    fn collects_packs(&self) -> bool {
        matches!(self.kind(), Kind::Registry(_))
    }
}
