//! Trust domains: sets of keys whose images share blocks, names and floors.

use rekindle_format::PublicKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// Safe as a file name.
    name: String,
    keys: Vec<PublicKey>,
}

impl Domain {
    /// The domain of a key that is grouped with no other.
    pub fn of_key(key: PublicKey) -> Self {
        Self { name: format!("key-{key:.32}"), keys: vec![key] }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn trusts(&self, key: &PublicKey) -> bool {
        self.keys.contains(key)
    }
}
