//! The document, and the session tokens that guard it.
//!
//! A token is its own expiry and a keyed hash of that, so a guest can ask for any number of them
//! and the host keeps nothing.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Counters;
use crate::lock;

const TAG_BYTES: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the metadata would be over the limit of {0} bytes; see --mmds-size-limit")]
    TooLarge(usize),
    #[error("there is no metadata to patch: PUT /mmds first")]
    Empty,
}

pub struct Store {
    /// Replaced whole, so that no reader holds the lock for long.
    document: Mutex<Option<Arc<Value>>>,
    limit: usize,
    key: [u8; 32],
    epoch: Instant,
    pub counters: Arc<Counters>,
}

impl Store {
    /// `limit` is the most bytes that the document may take as JSON.
    pub fn new(limit: usize) -> io::Result<Self> {
        let key = rekindle_disk::os::random::array()?;
        let epoch = Instant::now();
        Ok(Self { document: None.into(), limit, key, epoch, counters: Arc::default() })
    }

    pub fn get(&self) -> Option<Arc<Value>> {
        lock(&self.document).clone()
    }

    pub fn put(&self, document: Value) -> Result<(), StoreError> {
        if document.to_string().len() > self.limit {
            return Err(StoreError::TooLarge(self.limit));
        }
        *lock(&self.document) = Some(Arc::new(document));
        Ok(())
    }

    /// Applies a JSON merge patch (RFC 7396), whole or not at all. There is one writer.
    pub fn patch(&self, patch: Value) -> Result<(), StoreError> {
        let old = self.get().ok_or(StoreError::Empty)?;
        self.put(merged(Value::clone(&old), patch))
    }

    pub(super) fn new_token(&self, expires: Instant) -> String {
        let expiry =
            (expires.saturating_duration_since(self.epoch).as_millis() as u64).to_be_bytes();
        hex::encode([&expiry[..], &self.tag(expiry)].concat())
    }

    pub(super) fn is_valid(&self, token: &[u8], now: Instant) -> bool {
        let mut bytes = [0; 8 + TAG_BYTES];
        let decoded = hex::decode_to_slice(token, &mut bytes).ok();
        decoded.and(bytes.split_first_chunk()).is_some_and(|(&expiry, tag)| {
            let lasts = Duration::from_millis(u64::from_be_bytes(expiry));
            bool::from(tag.ct_eq(&self.tag(expiry)))
                && now.saturating_duration_since(self.epoch) < lasts
        })
    }

    /// The message has one length and the hash is cut short, so it cannot be extended.
    fn tag(&self, expiry: [u8; 8]) -> [u8; TAG_BYTES] {
        let hash = Sha256::new().chain_update(self.key).chain_update(expiry).finalize();
        std::array::from_fn(|at| hash[at])
    }
}

fn merged(old: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = old { fields } else { Map::new() };
    for (name, change) in changes {
        let old = fields.remove(&name).unwrap_or_default();
        if !change.is_null() {
            fields.insert(name, merged(old, change));
        }
    }
    fields.into()
}
