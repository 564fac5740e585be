//! An entry of `trust`: a key's file, alone or in a table with its limits.

use std::fmt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use rekindle_trust::NamePattern;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Value;
use toml::value::{Datetime, Offset};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct KeyConfig {
    pub key: PathBuf,
    /// `None` for any.
    pub images: Option<Vec<NamePattern>>,
    /// Seconds since 1970, UTC.
    #[serde(default, deserialize_with = "expiry")]
    pub expires: Option<u64>,
}

impl From<PathBuf> for KeyConfig {
    fn from(key: PathBuf) -> Self {
        Self { key, images: None, expires: None }
    }
}

struct PathOrTable;

impl<'de> Visitor<'de> for PathOrTable {
    type Value = KeyConfig;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key's file, or a table with `key`, `images` and `expires`")
    }

    fn visit_str<E: Error>(self, path: &str) -> Result<KeyConfig, E> {
        Ok(PathBuf::from(path).into())
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<KeyConfig, A::Error> {
        KeyConfig::deserialize(MapAccessDeserializer::new(table))
    }
}

impl<'de> Deserialize<'de> for KeyConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PathOrTable)
    }
}

fn expiry<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let written = match Value::deserialize(deserializer)? {
        Value::Datetime(written) => Some(written),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    };
    let advice = "write `expires` as 2030-01-31 or 2030-01-31T12:00:00Z";
    written.and_then(seconds).map(Some).ok_or_else(|| D::Error::custom(advice))
}

/// A date alone means its start, and a time without an offset is UTC.
fn seconds(Datetime { date, time, offset }: Datetime) -> Option<u64> {
    let time = time.map_or("00:00:00".to_owned(), |time| time.to_string());
    let as_utc = humantime::parse_rfc3339(&format!("{}T{time}Z", date?)).ok()?;
    let minutes = if let Some(Offset::Custom { minutes }) = offset { minutes } else { 0 };
    as_utc.duration_since(UNIX_EPOCH).ok()?.as_secs().checked_add_signed(-60 * i64::from(minutes))
}

#[cfg(test)]
mod tests {
    use rekindle_disk::config::text_file::parse_toml;

    use crate::Config;

    fn expiry(written: &str) -> Result<Option<u64>, String> {
        let text = format!("trust = ['a.pub',\n{{ key = 'b.pub', {written} }}]");
        parse_toml::<Config>(&text).map(|config| config.trust.unwrap()[1].expires)
    }

    #[test]
    fn an_expiry_is_a_date_or_a_time_with_or_without_quotes() {
        for written in
            ["2030-01-01", "'2030-01-01'", "2030-01-01T02:00:00+02:00", "2030-01-01 00:00:00"]
        {
            assert_eq!(
                expiry(&format!("expires = {written}")),
                Ok(Some(1_893_456_000)),
                "{written}"
            );
        }
    }

    #[test]
    fn a_limit_that_is_not_understood_is_never_ignored() {
        for written in [
            "expires = 2030",
            "expires = '90d'",
            "expires = 12:00:00",
            "image = ['os']",
            "images = ['*s']",
        ] {
            assert!(expiry(written).unwrap_err().starts_with("line 2: "), "{written}");
        }
    }
}
