//! A place that serves a repository's files.
//!
//! A call makes one attempt, and never holds more bytes than were asked for. One that returns bytes
//! ends by a deadline that is fixed when it starts. Retries and fail-over are the caller's. No message shows a credential.

mod folder;
mod ranges;
mod sink;
mod spool;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use derive_more::{Debug, Display};
use rekindle_format::{ImageName, Pack, layout};

use self::folder::{FilePart, Folder};
use self::ranges::RangeReader;
pub use self::sink::ResponseChunk;
use self::sink::{Sink, appending_to};
pub use self::spool::SpoolStore;
use crate::address::scheme;
use crate::backend::Server;
use crate::{Credentials, FetchError, OriginError, OriginOptions, net};

#[derive(Display)]
enum Backend {
    Folder(Folder),
    #[display("{_0}")]
    Server(Box<Server>, RangeReader),
}

/// Clones share their connections.
#[derive(Clone, Debug, Display)]
#[debug("{_0}")]
pub struct Origin(Arc<Backend>);

impl Origin {
    /// `address` is a folder, or an `http://`, `https://`, `s3://` or `oci://` URL. Does not touch
    /// the network, and needs no runtime.
    pub fn new(address: &str, options: &OriginOptions) -> Result<Self, OriginError> {
        let backend = match scheme(address) {
            None => Backend::Folder(
                Folder::new(address).map_err(|why| OriginError::address(address, why))?,
            ),
            Some(scheme) => {
                let client = net::Client::new(&options.ca_certs)?;
                let server = Server::new(&scheme, address, client, options.credentials.as_ref())?;
                Backend::Server(Box::new(server), RangeReader::default())
            }
        };
        Ok(Self(Arc::new(backend)))
    }

    /// Packs that the origin sends whole go there, in place of the folder for temporary files.
    pub fn spool_in(&self, store: Arc<dyn SpoolStore>) {
        if let Backend::Server(_, ranges) = &*self.0 {
            ranges.spool_in(store);
        }
    }

    /// Where it has a pack that a release of `name` lists.
    pub fn pack_path(&self, name: &ImageName, pack: &Pack) -> String {
        let is_registry = matches!(self.server(), Some(Server::Registry(_)));
        layout::pack(if is_registry { name } else { pack.owner(name) }, &pack.sha256)
    }

    /// The whole file at `path`, which is refused if it has more than `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: usize) -> Result<Bytes, FetchError> {
        let limit = limit as u64;
        // Boxed, because a request's state is large and callers hold many of these.
        let attempt = Box::pin(async {
            match &*self.0 {
                Backend::Folder(folder) => folder.read(path, FilePart::Whole { limit }).await,
                Backend::Server(server, _) => {
                    let found = server.read_file(path, limit).await?;
                    found.ok_or_else(|| FetchError::lacks("not found (HTTP 404)"))
                }
            }
        });
        let outcome = net::within(net::time_limit(limit), attempt).await;
        outcome.map(Bytes::from).map_err(|error| error.about(path))
    }

    /// For files that never change. Returns fewer bytes if the file ends inside `range`, and fails
    /// if it ends before.
    pub async fn read_range(&self, path: &str, range: Range<u64>) -> Result<Bytes, FetchError> {
        let limit = net::time_limit(range.end.saturating_sub(range.start));
        let mut bytes = Vec::new();
        let mut keep = appending_to(&mut bytes);
        let outcome = net::within(limit, self.stream(path, range, &mut keep)).await;
        drop(keep);
        outcome.map(|()| bytes.into()).map_err(|error| error.about(path))
    }

    /// Like [`Origin::read_range`], but gives `sink` the bytes as they arrive, and has no deadline
    /// for as long as they do.
    pub async fn stream_range(
        &self,
        path: &str,
        range: Range<u64>,
        sink: Sink<'_>,
    ) -> Result<(), FetchError> {
        self.stream(path, range, sink).await.map_err(|error| error.about(path))
    }

    pub(crate) fn server(&self) -> Option<&Server> {
        match &*self.0 {
            Backend::Folder(_) => None,
            Backend::Server(server, _) => Some(server),
        }
    }

    async fn stream(
        &self,
        path: &str,
        range: Range<u64>,
        sink: Sink<'_>,
    ) -> Result<(), FetchError> {
        match &*self.0 {
            _ if range.is_empty() => Ok(()),
            Backend::Folder(folder) => folder
                .read(path, FilePart::Range(range))
                .await
                .map(|it| sink(ResponseChunk::Bytes(&it))),
            Backend::Server(server, ranges) => {
                Box::pin(ranges.read(server, path, range, sink)).await
            }
        }
    }
}

/// For the fuzzer.
#[doc(hidden)]
impl Origin {
    pub fn scripted(
        address: &str,
        tenant: Credentials,
        script: net::Script,
    ) -> Result<Self, OriginError> {
        let scheme = scheme(address).unwrap_or_default();
        let client = net::Client::Scripted(script);
        let server = Server::new(&scheme, address, client, Some(&tenant))?;
        Ok(Self(Arc::new(Backend::Server(Box::new(server), RangeReader::default()))))
    }

    /// One attempt at one page of a listing. Returns where the next begins.
    pub async fn list_page(
        &self,
        folder: &str,
        from: Option<&str>,
    ) -> Result<Option<String>, FetchError> {
        let page = match self.server() {
            Some(Server::Bucket(bucket)) => bucket.list(folder, from).await,
            Some(Server::Registry(registry)) => registry.list(folder, from).await,
            _ => Err(FetchError::lacks("it cannot be listed")),
        };
        page.map(|page| page.next).map_err(|error| error.about(folder))
    }
}
