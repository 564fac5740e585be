//! One tenant's origins, and how they have been doing. Disks that name the same one share its
//! connections and its link.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rekindle_disk::congestion::OriginLink;
use rekindle_disk::protocol::{OriginStatus, Refusal};
use rekindle_disk::repairer::{FetchFailure, MAX_ORIGINS};
use rekindle_format::MAX_SIGNED_SIZE;
use rekindle_repo::{FetchError, Origin, OriginOptions, ResponseChunk};

use crate::lock;

const MAX_REMEMBERED: usize = 256;

#[derive(Clone)]
pub(crate) struct OriginClient {
    /// May hold credentials; `origin` is what messages show.
    pub(crate) address: String,
    pub(crate) origin: Origin,
    pub(crate) link: OriginLink,
    health: Arc<Mutex<OriginStatus>>,
}

impl OriginClient {
    pub(crate) fn is_folder(&self) -> bool {
        !self.address.contains("://")
    }

    pub(crate) async fn read_signed(&self, path: &str) -> Result<Bytes, FetchFailure> {
        let outcome = self.origin.read_file(path, MAX_SIGNED_SIZE).await;
        self.note(outcome.inspect(|bytes| self.count(bytes)))
    }

    /// Gives `sink` the bytes as they arrive.
    pub(crate) async fn read_range(
        &self,
        path: &str,
        range: Range<u64>,
        mut sink: impl FnMut(ResponseChunk) + Send,
    ) -> Result<(), FetchFailure> {
        let mut counting = |arrival: ResponseChunk| {
            if let ResponseChunk::Bytes(bytes) = arrival {
                self.count(bytes);
            }
            sink(arrival);
        };
        self.note(self.origin.stream_range(path, range, &mut counting).await)
    }

    /// For a request that the repairer has given up.
    pub(crate) fn note_stalled(&self) {
        let stalled =
            FetchError::Unreachable { reason: "it is too slow".to_owned(), retry_after: None };
        let _ = self.note::<()>(Err(stalled));
    }

    fn count(&self, bytes: &[u8]) {
        lock(&self.health).received_bytes += bytes.len() as u64;
    }

    fn note<T>(&self, result: Result<T, FetchError>) -> Result<T, FetchFailure> {
        let origin = &self.origin;
        let mut health = lock(&self.health);
        health.requests += 1;
        health.failed_requests += u64::from(result.is_err());
        health.away = None;
        result.map_err(|error| match error {
            FetchError::Unreachable { reason, retry_after } => {
                health.away = Some(reason.clone());
                FetchFailure::Unreachable {
                    reason: format!("origin {origin} is away: {reason}"),
                    retry_after,
                }
            }
            FetchError::Refused { reason } => {
                FetchFailure::Refused { reason: format!("origin {origin} cannot supply {reason}") }
            }
        })
    }
}

pub(crate) struct OriginPool {
    pub(crate) options: OriginOptions,
    known: Mutex<BTreeMap<String, OriginClient>>,
}

impl OriginPool {
    pub(crate) fn new(options: OriginOptions) -> Self {
        Self { options, known: Mutex::default() }
    }

    pub(crate) fn get(&self, addresses: &[String]) -> Result<Vec<OriginClient>, Refusal> {
        if addresses.len() > MAX_ORIGINS {
            return Err(Refusal::failed(format!("name at most {MAX_ORIGINS} origins")));
        }
        let mut known = lock(&self.known);
        if known.len() > MAX_REMEMBERED {
            known.clear();
        }
        let mut client = |address: &String| {
            if let Some(client) = known.get(address) {
                return Ok(client.clone());
            }
            let origin = Origin::new(address, &self.options).map_err(Refusal::failed)?;
            // Addresses that differ only in their credentials are one origin to the operator.
            let same_origin =
                known.values().find(|other| other.origin.to_string() == origin.to_string());
            let health = same_origin.map(|other| other.health.clone()).unwrap_or_default();
            lock(&health).origin = origin.to_string();
            let link = same_origin.map(|other| other.link.clone()).unwrap_or_default();
            let client = OriginClient { address: address.clone(), origin, link, health };
            Ok(known.entry(address.clone()).or_insert(client).clone())
        };
        addresses.iter().map(&mut client).collect()
    }

    pub(crate) fn status(&self) -> Vec<OriginStatus> {
        let mut all: Vec<_> =
            lock(&self.known).values().map(|client| lock(&client.health).clone()).collect();
        all.sort_by(|one, other| one.origin.cmp(&other.origin));
        all.dedup_by(|one, other| one.origin == other.origin);
        all
    }
}
