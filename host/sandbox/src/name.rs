//! The name of a VM or of a volume. It is safe as a file's name, and as a host name.

use std::fmt::{self, Display};
use std::io;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub(crate) fn random() -> io::Result<Self> {
        random_hex::<6>().map(|digits| Self(format!("vm-{digits}")))
    }

    pub(crate) fn with_random_end(&self) -> io::Result<Self> {
        random_hex::<4>().map(|digits| Self(format!("{:.1$}-{digits}", self.0, MAX_BYTES - 9)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|why| io::Error::other(why.to_string()))?;
    Ok(hex::encode(bytes))
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric();
        let is_name = text.len() <= MAX_BYTES
            && text.starts_with(is_plain)
            && text.chars().all(|c| is_plain(c) || "_.-".contains(c));
        match is_name {
            true => Ok(Self(text)),
            false => Err(format!(
                "{text:?} is no name; use up to {MAX_BYTES} letters, digits and `_.-`, \
                 with a letter or a digit first"
            )),
        }
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
