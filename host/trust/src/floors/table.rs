//! The floors as a value: how two copies combine, and which part of them a TPM vouches for.

use std::collections::BTreeMap;
use std::fmt;

use rekindle_format::{ChannelName, Digest, ImageName};
use serde::{Deserialize, Serialize};

use crate::Domain;

const MAX_RESETS_KEPT: usize = 32;
pub(super) const SHARDS: usize = 1024;

/// Of an image's name, or of a floor's key. All floors of one name have the same.
pub(super) fn shard_of(key: &str) -> usize {
    let name = key.rsplit('/').next().and_then(|rest| rest.split(':').next()).unwrap_or(key);
    Digest::of(name.as_bytes()).words()[0] as usize % SHARDS
}

/// The domains share one name space, so the highest of their floors holds for all of them.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// Its floor is a version.
    Image(&'a [Domain], &'a ImageName),
    /// Its floor is a sequence number.
    Channel(&'a [Domain], &'a ImageName, &'a ChannelName),
}

impl Subject<'_> {
    pub(super) fn shard(self) -> usize {
        let (Self::Image(_, name) | Self::Channel(_, name, _)) = self;
        shard_of(name.as_str())
    }

    fn keys(self) -> impl Iterator<Item = String> {
        let (domains, name, suffix) = match self {
            Self::Image(domains, name) => (domains, name, String::new()),
            Self::Channel(domains, name, channel) => (domains, name, format!(":{channel}")),
        };
        let domains = domains.iter().filter(|domain| domain.covers(name));
        domains.map(move |domain| format!("{}/{name}{suffix}", domain.name()))
    }
}

/// An operator's act that may have lowered floors.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    /// Seconds since 1970, UTC.
    pub time: u64,
    pub uid: u32,
    pub what: String,
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "user {} {}", self.uid, self.what.replace(char::is_control, " "))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// It counts only while a TPM vouches for it.
    pub tpm: bool,
    /// How many resets there have been. Within one epoch, floors only rise.
    pub epoch: u64,
    /// The last few.
    pub resets: Vec<Reset>,
    /// By `DOMAIN/NAME`.
    pub versions: BTreeMap<String, u64>,
    /// By `DOMAIN/NAME:CHANNEL`. They rise at every release, which would wear a TPM out.
    #[serde(skip)]
    pub sequences: BTreeMap<String, u64>,
    /// A bit for each shard that has more floors.
    #[serde(skip)]
    pub(super) shards: [u64; SHARDS / 64],
}

impl Table {
    pub(super) fn has_shard(&self, number: usize) -> bool {
        self.shards[number / 64] >> (number % 64) & 1 == 1
    }

    pub(super) fn set_shard(&mut self, number: usize, exists: bool) {
        let word = &mut self.shards[number / 64];
        *word = *word & !(1 << (number % 64)) | u64::from(exists) << (number % 64);
    }

    pub(super) fn has_shards(&self) -> bool {
        self.shards.iter().any(|word| *word != 0)
    }

    pub fn get(&self, subject: Subject) -> u64 {
        let floors = match subject {
            Subject::Image(..) => &self.versions,
            Subject::Channel(..) => &self.sequences,
        };
        subject.keys().filter_map(|key| floors.get(&key).copied()).max().unwrap_or(0)
    }

    /// Every domain gets the floor, so that it stays when one of their keys is retired.
    pub(super) fn raise(&mut self, subject: Subject, value: u64) -> u64 {
        let before = self.get(subject);
        let floors = match subject {
            Subject::Image(..) => &mut self.versions,
            Subject::Channel(..) => &mut self.sequences,
        };
        let floor = before.max(value);
        floors.extend(subject.keys().filter(|_| floor > 0).map(|key| (key, floor)));
        before
    }

    /// Forgets an image and its channels. The keys that have no named domain count as one, former
    /// ones included, or trusting one again would bring its floor back.
    pub(super) fn forget(&mut self, domains: &[Domain], name: &ImageName) {
        let is_of_key = Domain::is_of_one_key;
        let is_meant = |key: &str| {
            let (domain, rest) = key.split_once('/').unwrap_or_default();
            let shares = |other: &Domain| {
                other.name() == domain || is_of_key(other.name()) && is_of_key(domain)
            };
            rest.split(':').next() == Some(name.as_str()) && domains.iter().any(shares)
        };
        self.versions.retain(|key, _| !is_meant(key));
        self.sequences.retain(|key, _| !is_meant(key));
    }

    pub(super) fn begin_epoch(&mut self, reset: Reset) {
        self.epoch = self.epoch.saturating_add(1);
        self.resets.push(reset);
        self.resets.drain(..self.resets.len().saturating_sub(MAX_RESETS_KEPT));
    }

    /// Of the tables of the latest epoch, the highest of each floor.
    pub(super) fn merge<'a>(tables: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let mut merged = tables.clone().max_by_key(|table| table.epoch)?.clone();
        let epoch = merged.epoch;
        tables.filter(|table| table.epoch == epoch).for_each(|table| merged.raise_to(table));
        Some(merged)
    }

    pub(super) fn raise_to(&mut self, other: &Self) {
        self.shards.iter_mut().zip(other.shards).for_each(|(own, other)| *own |= other);
        for (own, other) in
            [(&mut self.versions, &other.versions), (&mut self.sequences, &other.sequences)]
        {
            for (key, &floor) in other {
                let highest = own.entry(key.clone()).or_default();
                *highest = floor.max(*highest);
            }
        }
    }

    /// Only the floors that differ from those of `earlier`.
    pub(super) fn since(&self, earlier: &Self) -> Self {
        let mut versions = self.versions.clone();
        let mut sequences = self.sequences.clone();
        versions.retain(|key, floor| earlier.versions.get(key) != Some(floor));
        sequences.retain(|key, floor| earlier.sequences.get(key) != Some(floor));
        Self { versions, sequences, ..Self::default() }
    }

    /// Greater for a table that came later.
    pub(super) fn age(&self) -> (u64, u128) {
        let floors = self.versions.values().chain(self.sequences.values());
        (self.epoch, floors.map(|&floor| u128::from(floor)).sum())
    }
}
