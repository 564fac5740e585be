//! What matters to us of the JSON documents in an image, by OCI's and by Docker's conventions.
//! They are read as Go reads them, since that is what images are tried with: a key may be in any
//! letter case, and `null` stands for a field that is absent.

use std::collections::BTreeMap;
use std::fmt;

use rekindle_format::Process;
use serde::Deserialize;
use serde::de::{DeserializeOwned, Error as _};
use serde_json::{Map, Value};

use super::digests::BlobDigest;

/// The objects whose keys are the user's own.
const FREE_FORM: [&str; 4] = ["annotations", "exposedports", "labels", "volumes"];

pub(super) fn parse<T: DeserializeOwned>(value: Value) -> serde_json::Result<T> {
    T::deserialize(in_lower_case(value)?)
}

/// The parser has bounded the depth.
fn in_lower_case(value: Value) -> serde_json::Result<Value> {
    match value {
        Value::Array(items) => items.into_iter().map(in_lower_case).collect(),
        Value::Object(fields) => {
            let mut folded = Map::new();
            for (key, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
                let key = key.to_lowercase();
                let value = if FREE_FORM.contains(&&*key) { value } else { in_lower_case(value)? };
                if folded.get(&key).is_some_and(|other| *other != value) {
                    let why = format_args!("{key:.40} has two values, in different letter cases");
                    return Err(serde_json::Error::custom(why));
                }
                folded.insert(key, value);
            }
            Ok(folded.into())
        }
        other => Ok(other),
    }
}

/// An index has `manifests`. An image's manifest has `config` and `layers`.
#[derive(Deserialize)]
pub(super) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: BlobDigest,
    pub size: u64,
    #[serde(default)]
    pub platform: Platform,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn names(&self) -> Vec<String> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.iter().filter_map(|key| self.annotations.get(*key).cloned()).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

/// How well a platform suits the hosts. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    AnyHost,
    /// It needs instructions that some hosts lack.
    SomeHosts,
    /// It does not say. Docker runs such an image.
    Unknown,
}

impl Platform {
    /// `None` if it is another one than linux/amd64.
    pub fn fit(&self) -> Option<Fit> {
        match (&*self.os.to_lowercase(), &*self.architecture.to_lowercase(), &*self.variant) {
            ("linux" | "", "", _) => Some(Fit::Unknown),
            ("linux" | "", "amd64" | "x86_64" | "x86-64", "" | "v1") => Some(Fit::AnyHost),
            ("linux" | "", "amd64" | "x86_64" | "x86-64", _) => Some(Fit::SomeHosts),
            _ => None,
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.20}/{:.20}", self.os, self.architecture)
    }
}

/// An element of the `manifest.json` of `docker save`.
#[derive(Deserialize)]
pub(super) struct DockerSaveManifest {
    pub config: String,
    #[serde(default, rename = "repotags")]
    pub repo_tags: Vec<String>,
    #[serde(default)]
    pub layers: Vec<String>,
}

/// An image's configuration. Before Docker 1.10 each layer had one, with `parent` for `rootfs`.
#[derive(Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default)]
    pub config: RunConfig,
    pub rootfs: Option<RootFs>,
    #[serde(default)]
    pub parent: String,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digests of the layers, without their compression.
    #[serde(default)]
    pub diff_ids: Vec<BlobDigest>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RunConfig {
    entrypoint: Option<Words>,
    cmd: Option<Words>,
    env: Vec<String>,
    user: String,
    #[serde(rename = "workingdir")]
    working_dir: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a command is neither a list of strings nor one string")]
enum Words {
    List(Vec<String>),
    One(String),
}

impl From<RunConfig> for Process {
    fn from(config: RunConfig) -> Self {
        let list = |words| match words {
            Some(Words::List(words)) => words,
            Some(Words::One(word)) if !word.is_empty() => vec![word],
            _ => Vec::new(),
        };
        let RunConfig { entrypoint, cmd, env, user, working_dir } = config;
        Self { entrypoint: list(entrypoint), command: list(cmd), env, user, working_dir }
    }
}
