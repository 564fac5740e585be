//! Amazon's shared `config` and `credentials` files. No message quotes them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::credentials::{in_home, read, variable};

pub(super) type Settings = HashMap<String, String>;

/// By the section's title, such as `dev` or `sso-session corp`.
#[derive(Default)]
pub(super) struct Profiles(HashMap<String, Settings>);

impl Profiles {
    /// The process's: the configuration file, overlaid with the credentials file.
    pub fn own() -> Result<Self, String> {
        let mut profiles = Self::default();
        for (name, usual) in [
            ("AWS_CONFIG_FILE", ".aws/config"),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ] {
            let named = variable(name).and_then(|path| match path.strip_prefix("~/") {
                Some(rest) => in_home(rest),
                None => Some(PathBuf::from(path)),
            });
            if let Some(path) = named.or_else(|| in_home(usual)) {
                profiles.add(&read(&path, true)?.unwrap_or_default());
            }
        }
        Ok(profiles)
    }

    pub fn in_file(path: &Path) -> Result<Self, String> {
        let mut profiles = Self::default();
        profiles.add(&read(path, false)?.unwrap_or_default());
        Ok(profiles)
    }

    pub fn get(&self, title: &str) -> Option<&Settings> {
        self.0.get(title)
    }

    /// An INI library does not serve here: a key without a value opens a block of indented
    /// settings, which are one service's and not the profile's.
    pub fn add(&mut self, text: &str) {
        let mut section = None;
        let mut block_indent = None;
        for line in text.split(['\n', '\r']) {
            let indent = line.len() - line.trim_start().len();
            let line = line.trim();
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            if block_indent.is_some_and(|outer| indent > outer) {
                continue;
            }
            block_indent = None;
            if let Some((title, _)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
                let title = Vec::from_iter(title.split_whitespace()).join(" ");
                let title = title.strip_prefix("profile ").unwrap_or(&title).replace('"', "");
                section = Some(self.0.entry(title).or_default());
            } else if let (Some((key, value)), Some(section)) = (line.split_once('='), &mut section)
            {
                let key = key.trim().to_lowercase();
                let is_command = key == "credential_process";
                let value =
                    if is_command { value.trim() } else { unquoted(without_comment(value).trim()) };
                if !value.is_empty() {
                    section.insert(key, value.to_owned());
                } else if !key.starts_with("aws_") {
                    block_indent = Some(indent);
                }
            }
        }
    }
}

/// Amazon's SDK for Go drops quotes around a value, so people write them.
fn unquoted(value: &str) -> &str {
    let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).unwrap_or(value)
}

fn without_comment(value: &str) -> &str {
    let mut marks = value.match_indices(['#', ';']).map(|(at, _)| &value[..at]);
    marks.find(|before| before.ends_with([' ', '\t'])).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_has_only_its_own_settings() {
        let mut profiles = Profiles::default();
        profiles.add(
            "[default]\na=A#1\n  B = b= ; why\n# c = old\ns3 =\n  endpoint_url = nested\nd = '4'\n\
             [profile  other] ; note\r\na = other\r\n",
        );
        let pairs = [("a", "A#1"), ("b", "b="), ("d", "4")];
        let expected = Settings::from(pairs.map(|(key, value)| (key.into(), value.into())));
        assert_eq!(profiles.get("default"), Some(&expected));
        assert_eq!(profiles.get("other").unwrap()["a"], "other");
    }
}
