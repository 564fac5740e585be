//! Names of images and channels. A valid one is safe in a path, a URL and a log line.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::FormatError;

/// The largest whole number that every JSON reader keeps exactly.
pub const MAX_VERSION: u64 = (1 << 53) - 1;

/// Lets serde use a type's `FromStr` and `Display`.
macro_rules! string_conversions {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = FormatError;
            fn try_from(text: String) -> Result<Self, FormatError> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    };
}
pub(crate) use string_conversions;

macro_rules! name_type {
    ($type:ident, $what:literal, $rule:literal, $allowed:expr) => {
        #[derive(
            Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(try_from = "String", into = "String")]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = FormatError;
            fn from_str(text: &str) -> Result<Self, FormatError> {
                if $allowed(text) {
                    Ok(Self(text.to_owned()))
                } else {
                    Err(refuse($what, text, $rule))
                }
            }
        }

        string_conversions!($type);
    };
}

name_type!(
    ImageName,
    "image name",
    "use 1 to 128 of a-z 0-9 . _ - and start with a letter or a digit",
    is_name
);
name_type!(
    ChannelName,
    "channel",
    "use 1 to 128 of a-z 0-9 . _ - (not digits alone) and start with a letter or a digit",
    |text| is_name(text) && !is_number(text)
);

fn is_name(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= 128
        && text.bytes().next().is_some_and(plain)
        && text.bytes().all(|byte| plain(byte) || b"._-".contains(&byte))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn refuse(what: &'static str, text: &str, rule: &'static str) -> FormatError {
    FormatError::Name { what, text: text.chars().take(160).collect(), rule }
}

impl Default for ChannelName {
    fn default() -> Self {
        Self("latest".to_owned())
    }
}

#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub enum Selector {
    Channel(ChannelName),
    Version(u64),
}

/// `NAME`, `NAME:CHANNEL` or `NAME:VERSION`.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{name}:{selector}")]
#[serde(try_from = "String", into = "String")]
pub struct ImageRef {
    pub name: ImageName,
    pub selector: Selector,
}

impl FromStr for ImageRef {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let Some((name, selector)) = text.split_once(':') else {
            let selector = Selector::Channel(ChannelName::default());
            return Ok(Self { name: text.parse()?, selector });
        };
        let name = name.parse()?;
        if !is_number(selector) {
            return Ok(Self { name, selector: Selector::Channel(selector.parse()?) });
        }
        match selector.parse() {
            Ok(version @ ..=MAX_VERSION) => Ok(Self { name, selector: Selector::Version(version) }),
            _ => Err(refuse("version", selector, "it must be below 2^53")),
        }
    }
}

string_conversions!(ImageRef);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_name_a_channel_or_a_version() {
        let selector = |text: &str| text.parse::<ImageRef>().unwrap().selector;
        assert_eq!(selector("debian-12.5"), Selector::Channel("latest".parse().unwrap()));
        assert_eq!(selector("os:1.2"), Selector::Channel("1.2".parse().unwrap()));
        assert_eq!(selector("os:007"), Selector::Version(7));
    }

    #[test]
    fn nothing_escapes_a_folder_a_url_or_a_line() {
        let long = "a".repeat(129);
        let bad = ["", "..", "a/b", "-a", "a%2f", "a\n", "A", "a:", ":a", "a:..", "a:b:c", &long];
        for text in bad.into_iter().chain(["a:9007199254740992"]) {
            let refusal = text.parse::<ImageRef>().unwrap_err().to_string();
            assert!(!refusal.contains('\n'), "{refusal}");
        }
        assert!("12".parse::<ChannelName>().is_err());
    }
}
