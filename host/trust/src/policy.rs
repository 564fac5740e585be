//! Judges signed files by one name space's keys and deny-list. The time is an argument.

use std::time::{Duration, UNIX_EPOCH};

use rekindle_format::{Document, FormatError, ImageName, Manifest, Signed};

use crate::{Denial, Domain};

/// The end of the year 9999.
const LAST_DATE: u64 = 253_402_300_799;

/// A document whose signature has been checked.
#[derive(Clone)]
pub struct Verified<T> {
    pub signed: Signed<T>,
    pub document: T,
    /// Of the first trusted key that signed it.
    pub domain: Domain,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("the {what} is signed by key {key}, which {why}")]
    Key { what: &'static str, key: String, why: String },
    #[error("version {0} is on this host's deny-list; use another release")]
    Denied(u64),
    #[error(
        "version {0} was made from {1}, which is on this host's deny-list; use another release"
    )]
    AncestorDenied(u64, String),
    #[error("version {0} expired at {when}; use a newer release", when = date(*.1))]
    Expired(u64, u64),
}

/// One named domain, or all the keys that are in none.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub domains: Vec<Domain>,
    pub deny: Vec<Denial>,
}

impl Policy {
    /// Whether a release, whoever signed it, may start.
    pub fn permits(&self, release: &Verified<Manifest>, now: u64) -> Result<(), PolicyError> {
        let id = release.signed.id();
        let manifest = &release.document;
        if self.deny.iter().any(|denial| denial.matches(id, manifest)) {
            return Err(PolicyError::Denied(manifest.version));
        }
        let is_denied = |it: &&_| self.deny.iter().any(|denial| denial.matches_ancestor(it));
        if let Some(ancestor) = manifest.ancestors.iter().find(is_denied) {
            return Err(PolicyError::AncestorDenied(manifest.version, ancestor.to_string()));
        }
        match manifest.expires.filter(|&expires| expires <= now) {
            Some(expires) => Err(PolicyError::Expired(manifest.version, expires)),
            None => Ok(()),
        }
    }
}

impl<T: Document> Verified<T> {
    /// Accepts a file that a key of `domains` has signed, if that key may sign `name` now. The
    /// caller checks that the document is about `name`.
    pub fn new(
        bytes: &[u8],
        domains: &[Domain],
        name: &ImageName,
        now: u64,
    ) -> Result<Self, PolicyError> {
        let signed = Signed::parse(bytes)?;
        let domain_of = |key: &_| domains.iter().find(|domain| domain.trusts(key, name, now));
        match signed.verify(|key| domain_of(key).is_some()) {
            Ok((document, signer)) => {
                let domain = domain_of(&signer).expect("only a trusted key verifies").clone();
                Ok(Self { signed, document, domain })
            }
            Err(untrusted @ FormatError::Untrusted { .. }) => {
                let signers = signed.signers();
                let mut keys = domains.iter().flat_map(Domain::keys);
                let known = keys.find(|key| signers.contains(&key.key)).ok_or(untrusted)?;
                let why = match known.expires.filter(|_| known.has_expired(now)) {
                    Some(expires) => format!("expired at {}", date(expires)),
                    None => format!("may not sign {name}"),
                };
                Err(PolicyError::Key { what: T::KIND, key: format!("{:.16}", known.key), why })
            }
            Err(error) => Err(error.into()),
        }
    }

    /// A file of `domain`'s that any key has signed: for what the host admitted under keys that it
    /// may since have given up. Nothing may start on the word of such a file.
    pub fn by_anyone(bytes: &[u8], domain: &Domain) -> Option<Self> {
        let signed = Signed::parse(bytes).ok()?;
        let (document, _) = signed.verify(|_| true).ok()?;
        Some(Self { signed, document, domain: domain.clone() })
    }
}

/// Seconds since 1970, as RFC 3339 writes them.
pub fn date(seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_DATE));
    humantime::format_rfc3339_seconds(time).to_string()
}
