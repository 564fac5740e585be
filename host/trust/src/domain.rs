//! Trust domains: sets of keys whose images share blocks, names and floors.

use rekindle_format::{ImageName, PublicKey};
use serde::Deserialize;

const OF_KEY: &str = "key-";

/// An image's name, or the start of one followed by `*`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct NamePattern(String);

impl TryFrom<String> for NamePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text == "*" || text.strip_suffix('*').unwrap_or(&text).parse::<ImageName>().is_ok() {
            true => Ok(Self(text)),
            false => Err(format!("{text:?} is neither an image's name nor the start of one and *")),
        }
    }
}

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &ImageName) -> bool {
        match self.0.strip_suffix('*') {
            Some(start) => name.as_str().starts_with(start),
            None => name.as_str() == self.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrustedKey {
    pub key: PublicKey,
    /// `None` for any.
    pub images: Option<Vec<NamePattern>>,
    /// Seconds since 1970, UTC.
    pub expires: Option<u64>,
}

impl From<PublicKey> for TrustedKey {
    fn from(key: PublicKey) -> Self {
        Self { key, images: None, expires: None }
    }
}

impl TrustedKey {
    pub fn covers(&self, name: &ImageName) -> bool {
        self.images.as_ref().is_none_or(|images| images.iter().any(|image| image.matches(name)))
    }

    pub fn has_expired(&self, now: u64) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// Safe as a file name.
    name: String,
    keys: Vec<TrustedKey>,
}

impl Domain {
    /// The domain of a key that is grouped with no other.
    pub fn of_key(key: impl Into<TrustedKey>) -> Self {
        let key = key.into();
        Self { name: format!("{OF_KEY}{:.32}", key.key), keys: vec![key] }
    }

    /// What is left of a domain once the configuration no longer has it.
    pub fn former(name: &str) -> Option<Self> {
        name.parse::<ImageName>().ok().map(|_| Self { name: name.to_owned(), keys: Vec::new() })
    }

    /// Whether `name` is one that [`Domain::of_key`] gives.
    pub fn is_of_one_key(name: &str) -> bool {
        name.starts_with(OF_KEY)
    }

    pub fn named(name: &str, keys: Vec<TrustedKey>) -> Result<Self, String> {
        if name.parse::<ImageName>().is_err() || name.starts_with(OF_KEY) {
            let rule = "use a-z 0-9 . _ -, and start with a letter or a digit but not with key-";
            return Err(format!("{name:?} is not a valid name for a trust domain: {rule}"));
        }
        Ok(Self { name: name.to_owned(), keys })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn keys(&self) -> &[TrustedKey] {
        &self.keys
    }

    pub fn trusts(&self, signer: &PublicKey, name: &ImageName, now: u64) -> bool {
        self.keys.iter().any(|key| key.key == *signer && key.covers(name) && !key.has_expired(now))
    }

    /// Whether any of its keys may, or once could, sign `name`.
    pub fn covers(&self, name: &ImageName) -> bool {
        self.keys.iter().any(|key| key.covers(name))
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::SecretKey;

    use super::*;

    #[test]
    fn a_key_signs_only_its_names_and_only_until_it_expires() {
        let key = SecretKey::from_seed([1; 32]).public();
        let images = ["os", "web-*"].map(|text| text.to_owned().try_into().unwrap());
        let domain =
            Domain::of_key(TrustedKey { key, images: Some(images.into()), expires: Some(100) });
        let trusts = |(name, now): (&str, _)| domain.trusts(&key, &name.parse().unwrap(), now);
        assert_eq!([("os", 99), ("web-1", 0)].map(trusts), [true; 2]);
        assert_eq!([("os", 100), ("os2", 0), ("web", 0), ("a-web-1", 0)].map(trusts), [false; 4]);
        for text in ["", "*web", "a*b", "a**", "os:1"] {
            assert!(NamePattern::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_former_domain_names_no_other_folder() {
        let domain = Domain::of_key(SecretKey::from_seed([1; 32]).public());
        assert_eq!(Domain::former(domain.name()).unwrap().keys(), []);
        for name in ["", "..", "key-/../a"] {
            assert_eq!(Domain::former(name), None);
        }
    }
}
