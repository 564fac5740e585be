//! Sizes and periods as people type them, on a command line, in TOML or in JSON.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `512`, `10G`, `1.5 GiB` (powers of 1024) or `10GB` (powers of 1000).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_prefix = |c: char| "kmgtpeKMGTPE".contains(c);
        // As in QEMU and Docker, `16M` is `16Mi`.
        let binary = if text.trim().ends_with(is_prefix) { "i" } else { "" };
        // "1.000" may mean a thousand, and no size has a part of a byte.
        let is_ambiguous = text.contains('.') && !text.contains(is_prefix);
        match format!("{}{binary}", text.trim()).parse() {
            // The library saturates.
            Ok(bytesize::ByteSize(bytes)) if bytes < u64::MAX && !is_ambiguous => Ok(Self(bytes)),
            _ => Err(format!("{text:?} is not a size; write it as 4096, 512M or 10GiB")),
        }
    }
}

impl fmt::Display for ByteSize {
    /// Rounded, for people.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).fmt(f)
    }
}

/// `500ms`, `30s`, `10m`, `1h 30m` or a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub Duration);

impl Period {
    /// Keeps every deadline that is computed from a period far from overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 366 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = text.trim().parse().ok().map(Duration::from_secs);
        match seconds.or_else(|| humantime::parse_duration(text).ok()) {
            Some(period) if period <= Self::LONGEST => Ok(Self(period)),
            Some(_) => Err(format!("{text:?} is longer than 100 years")),
            None => Err(format!("{text:?} is not a period; write it as 500ms, 30s, 10m or 7d")),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

struct NumberOrText<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for NumberOrText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrText("a size such as \"10GiB\"", PhantomData))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrText("a period such as \"30s\"", PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let cases = [
            ("512", 512),
            ("10G", 10 << 30),
            ("16M", 16 << 20),
            ("2p", 2 << 50),
            (" 10 gib ", 10 << 30),
            ("1.5M", 3 << 19),
            ("10GB", 10_000_000_000),
            ("9007199254740993", (1 << 53) + 1),
        ];
        for (text, bytes) in cases {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
        for text in ["", "G", "-1", "1.000", "1,5G", "10Gé", "10X", "1.2.3M", "99999999T"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
        assert_eq!([900, 3 << 19].map(|n| ByteSize(n).to_string()), ["900 B", "1.5 MiB"]);
    }

    #[test]
    fn periods() {
        assert_eq!(
            ["90", "1m 30s"].map(str::parse),
            [Ok(Period::seconds(90)), Ok(Period::seconds(90))]
        );
        for text in ["", "soon", "-1", "18446744073709551615"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }
}
