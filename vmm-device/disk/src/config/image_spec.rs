//! What an operator says about a verified drive: the `image` object of the REST API, and the
//! `.rekindle` file with the same fields.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use rekindle_format::ImageRef;
use serde::{Deserialize, Serialize};

use crate::config::{ByteSize, Period, resolve_origin, resolve_path, text_file};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealMode {
    #[default]
    On,
    Off,
    Delayed,
}

impl FromStr for HealMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        serde_json::from_value(text.into()).map_err(|_| "choose on, off or delayed".to_owned())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageSpec {
    pub name: ImageRef,
    /// A trust domain that the daemon's configuration names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// In place of the daemon's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<String>,
    /// By default the daemon places the disk file in its state folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<PathBuf>,
    /// Takes `disk` even if it holds something other than a release of this image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overwrite: bool,
    /// Keeps the guest's writes. It is made if it does not exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlay: Option<PathBuf>,
    /// Throws the guest's writes away.
    #[serde(default)]
    pub ephemeral: bool,
    /// Makes the drive larger than the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// The most space that the overlay may take. The host's own quota holds if it is lower.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<ByteSize>,
    #[serde(default)]
    pub heal: HealMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heal_delay: Option<Period>,
    /// Bytes per second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heal_rate: Option<ByteSize>,
    /// How often to look over a whole disk again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scrub: Option<Period>,
    /// How long a request waits for an origin before it fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Period>,
    /// Gets the list of the blocks that the guest reads, for `rekindle publish --profile`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record_profile: Option<PathBuf>,
}

impl ImageSpec {
    pub const DEFAULT_DEADLINE: Period = Period::seconds(600);
    pub const DEFAULT_HEAL_DELAY: Period = Period::seconds(30);

    pub fn new(name: ImageRef) -> Self {
        Self {
            name,
            domain: None,
            origins: Vec::new(),
            disk: None,
            overwrite: false,
            overlay: None,
            ephemeral: false,
            size: None,
            quota: None,
            heal: HealMode::On,
            heal_delay: None,
            heal_rate: None,
            scrub: None,
            deadline: None,
            record_profile: None,
        }
    }

    /// Paths in the file are relative to its folder.
    pub fn from_descriptor(path: &Path) -> Result<Self, String> {
        let refuse = |why| format!("cannot use the drive descriptor {path:?}: {why}");
        let text = text_file::read(path).map_err(refuse)?;
        let mut spec: Self = text_file::parse_toml(&text).map_err(refuse)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        for path in
            [&mut spec.disk, &mut spec.overlay, &mut spec.record_profile].into_iter().flatten()
        {
            *path = resolve_path(folder, path).map_err(refuse)?;
        }
        for origin in &mut spec.origins {
            *origin = resolve_origin(folder, origin).map_err(refuse)?;
        }
        Ok(spec)
    }

    /// Checks what can be checked without the daemon or a file.
    pub fn validate(&self, read_only: bool) -> Result<(), String> {
        let has_overlay = self.overlay.is_some() || self.ephemeral;
        let is_off = self.heal == HealMode::Off;
        let is_zero = |period: Option<Period>| period.is_some_and(|period| period.0.is_zero());
        let rules = [
            (self.overlay.is_some() && self.ephemeral, "overlay and ephemeral exclude each other"),
            (
                !read_only && !has_overlay,
                "a writable verified drive must name its overlay or say ephemeral",
            ),
            (
                read_only && self.size.or(self.quota).is_some(),
                "size and quota need a writable drive",
            ),
            (
                self.heal_delay.is_some() && self.heal != HealMode::Delayed,
                "heal_delay needs heal to be delayed",
            ),
            (
                is_off && (self.scrub.is_some() || self.heal_rate.is_some()),
                "scrub and heal_rate need the healer, which is off",
            ),
            (self.heal_rate == Some(ByteSize(0)), "heal_rate must be above zero; heal can be off"),
            (
                is_zero(self.scrub) || is_zero(self.deadline),
                "scrub and deadline must be above zero",
            ),
        ];
        match rules.iter().find(|(broken, _)| *broken) {
            Some((_, rule)) => Err(format!("image {}: {rule}", self.name)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> (PathBuf, Result<ImageSpec, String>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("root.rekindle");
        std::fs::write(&path, bytes).unwrap();
        (folder.path().to_owned(), ImageSpec::from_descriptor(&path))
    }

    #[test]
    fn a_descriptor_is_read_as_editors_save_it() {
        let text = "\u{feff}name = 'os:3' \r\norigins = ['repo', 'http://a/']\r\n\
                    overlay = 'é 1.overlay'\r\nsize = '10G'\r\ndeadline = 90\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let (folder, spec) = read(bytes);
            let expected = ImageSpec {
                origins: vec![folder.join("repo").display().to_string(), "http://a/".to_owned()],
                overlay: Some(folder.join("é 1.overlay")),
                size: Some(ByteSize(10 << 30)),
                deadline: Some(Period::seconds(90)),
                ..ImageSpec::new("os:3".parse().unwrap())
            };
            assert_eq!(spec, Ok(expected));
        }
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line() {
        let refusal = read(b"name = 'os'\n\ntrust = 'my.pub'\n").1.unwrap_err();
        assert!(refusal.contains("line 3: unknown field `trust`"), "{refusal}");
    }

    #[test]
    fn writes_need_somewhere_to_go() {
        let mut spec = ImageSpec::new("os".parse().unwrap());
        assert!(spec.validate(true).is_ok());
        assert!(spec.validate(false).unwrap_err().contains("overlay or say ephemeral"));
        spec.ephemeral = true;
        assert!(spec.validate(false).is_ok());
        spec.overlay = Some("kept".into());
        assert!(spec.validate(false).is_err());
    }
}
