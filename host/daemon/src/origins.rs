//! One tenant's origins, and how they have been doing. Disks that name the same one share its
//! connections.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rekindle_format::MAX_SIGNED_SIZE;
use rekindle_proto::{OriginStatus, Refusal};
use rekindle_repair::{FetchFailure, MAX_ORIGINS};
use rekindle_repo::{FetchError, Origin, OriginOptions};

use crate::lock;

const MAX_REMEMBERED: usize = 256;

#[derive(Clone)]
pub(crate) struct Source {
    /// May hold credentials; `origin` is what messages show.
    pub(crate) address: String,
    pub(crate) origin: Origin,
    health: Arc<Mutex<OriginStatus>>,
}

impl Source {
    pub(crate) fn is_folder(&self) -> bool {
        !self.address.contains("://")
    }

    pub(crate) async fn read_signed(&self, path: &str) -> Result<Bytes, FetchFailure> {
        self.note(self.origin.read_file(path, MAX_SIGNED_SIZE).await)
    }

    pub(crate) async fn read_range(
        &self,
        path: &str,
        range: Range<u64>,
    ) -> Result<Bytes, FetchFailure> {
        self.note(self.origin.read_range(path, range).await)
    }

    fn note(&self, result: Result<Bytes, FetchError>) -> Result<Bytes, FetchFailure> {
        let (origin, mut health) = (&self.origin, lock(&self.health));
        health.requests += 1;
        health.failed_requests += u64::from(result.is_err());
        health.received_bytes += result.as_ref().map_or(0, |bytes| bytes.len() as u64);
        health.away = None;
        result.map_err(|error| match error {
            FetchError::Away { reason, retry_after } => {
                health.away = Some(reason.clone());
                FetchFailure::Away {
                    reason: format!("origin {origin} is away: {reason}"),
                    retry_after,
                }
            }
            FetchError::Lacks { reason } => {
                FetchFailure::Lacks { reason: format!("origin {origin} cannot supply {reason}") }
            }
        })
    }
}

pub(crate) struct Origins {
    pub(crate) options: OriginOptions,
    known: Mutex<BTreeMap<String, Source>>,
}

impl Origins {
    pub(crate) fn new(options: OriginOptions) -> Self {
        Self { options, known: Mutex::default() }
    }

    pub(crate) fn get(&self, addresses: &[String]) -> Result<Vec<Source>, Refusal> {
        if addresses.len() > MAX_ORIGINS {
            return Err(Refusal::failed(format!("name at most {MAX_ORIGINS} origins")));
        }
        let mut known = lock(&self.known);
        if known.len() > MAX_REMEMBERED {
            known.clear();
        }
        let mut source = |address: &String| {
            if let Some(source) = known.get(address) {
                return Ok(source.clone());
            }
            let origin = Origin::new(address, &self.options).map_err(Refusal::failed)?;
            // Addresses that differ only in their credentials are one origin to the operator.
            let namesake =
                known.values().find(|other| other.origin.to_string() == origin.to_string());
            let health = namesake.map(|other| other.health.clone()).unwrap_or_default();
            lock(&health).origin = origin.to_string();
            let source = Source { address: address.clone(), origin, health };
            Ok(known.entry(address.clone()).or_insert(source).clone())
        };
        addresses.iter().map(&mut source).collect()
    }

    pub(crate) fn status(&self) -> Vec<OriginStatus> {
        let mut all: Vec<_> =
            lock(&self.known).values().map(|source| lock(&source.health).clone()).collect();
        all.sort_by(|one, other| one.origin.cmp(&other.origin));
        all.dedup_by(|one, other| one.origin == other.origin);
        all
    }
}
