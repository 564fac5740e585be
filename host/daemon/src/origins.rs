//! The origins that the daemon has been asked to use. Disks that name the same one share its
//! connections.

use std::collections::HashMap;
use std::sync::Mutex;

use rekindle_proto::Refusal;
use rekindle_repair::{FetchFailure, MAX_ORIGINS};
use rekindle_repo::{FetchError, Origin, OriginOptions};

use crate::lock;

const MAX_REMEMBERED: usize = 256;

#[derive(Clone)]
pub(crate) struct Source {
    /// May hold credentials; `origin` is what messages show.
    pub(crate) address: String,
    pub(crate) origin: Origin,
}

impl Source {
    pub(crate) fn is_folder(&self) -> bool {
        !self.address.contains("://")
    }

    pub(crate) fn failure(&self, error: FetchError) -> FetchFailure {
        let origin = &self.origin;
        match error {
            FetchError::Away { reason, retry_after } => FetchFailure::Away {
                reason: format!("origin {origin} is away: {reason}"),
                retry_after,
            },
            FetchError::Lacks { reason } => {
                FetchFailure::Lacks { reason: format!("origin {origin} cannot supply {reason}") }
            }
        }
    }
}

pub(crate) struct Origins {
    options: OriginOptions,
    known: Mutex<HashMap<String, Origin>>,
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
            let origin = match known.get(address) {
                Some(origin) => origin.clone(),
                None => Origin::new(address, &self.options).map_err(Refusal::failed)?,
            };
            known.insert(address.clone(), origin.clone());
            Ok(Source { address: address.clone(), origin })
        };
        addresses.iter().map(&mut source).collect()
    }
}
