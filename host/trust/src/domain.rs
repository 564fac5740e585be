//! Trust domains: sets of keys whose images share blocks, names and floors.

use rekindle_format::{ImageName, PublicKey};

const OF_KEY: &str = "key-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// Safe as a file name.
    name: String,
    keys: Vec<PublicKey>,
}

impl Domain {
    /// The domain of a key that is grouped with no other.
    pub fn of_key(key: PublicKey) -> Self {
        Self { name: format!("{OF_KEY}{key:.32}"), keys: vec![key] }
    }

    pub fn named(name: &str, keys: Vec<PublicKey>) -> Result<Self, String> {
        if name.parse::<ImageName>().is_err() || name.starts_with(OF_KEY) {
            let rule = "use a-z 0-9 . _ -, and start with a letter or a digit but not with key-";
            return Err(format!("{name:?} is not a valid name for a trust domain: {rule}"));
        }
        if keys.is_empty() {
            return Err(format!("the trust domain {name} has no key"));
        }
        Ok(Self { name: name.to_owned(), keys })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn trusts(&self, key: &PublicKey) -> bool {
        self.keys.contains(key)
    }
}
