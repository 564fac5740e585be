//! How a repository's files are laid out in a registry, as `docs/format.md` specifies it.

use base64::prelude::{BASE64_STANDARD, Engine};
use rekindle_format::{Digest, Pack};
use serde::Deserialize;
use serde_json::json;

use crate::FetchError;

pub(super) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub(super) const EMPTY_CONFIG: &[u8] = b"{}";
const FILE_TYPE: &str = "application/vnd.rekindle.file.v1";
const PACK_TYPE: &str = "application/vnd.rekindle.pack.v1";
const MAX_TAG: usize = 128;

/// The image that `path` belongs to, and the path within its OCI repository.
pub(super) fn locate(path: &str) -> Result<(&str, String), FetchError> {
    let (name, rest) = path.split_once('/').unwrap_or((path, ""));
    if !is_component(name) {
        let why = "a registry takes only names whose . _ or - stand between letters and digits";
        return Err(FetchError::lacks(why));
    }
    if let Some(digest) = rest.strip_prefix("packs/") {
        return Ok((name, format!("blobs/sha256:{digest}")));
    }
    let tag = rest.trim_start_matches('.').replace('/', "-");
    if tag.len() > MAX_TAG {
        return Err(FetchError::lacks("its name is too long for a registry's tag; shorten it"));
    }
    Ok((name, format!("manifests/{tag}")))
}

/// Whether `text` may stand between two slashes of a repository's name.
pub(super) fn is_component(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint =
        |joint: &str| matches!(joint, "." | "_" | "__") || joint.bytes().all(|b| b == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_joint)
}

/// The manifest that carries a file. It names the packs, so the registry does not collect them, and
/// the file's path, so no two tags share a manifest: deleting one would delete both.
pub(super) fn wrap(path: &str, file: &[u8], packs: &[Pack]) -> Vec<u8> {
    let descriptor = |kind: &str, digest: Digest, size: u64| json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": size });
    let describe = |kind, bytes: &[u8]| descriptor(kind, Digest::of(bytes), bytes.len() as u64);
    let mut layers = vec![describe(FILE_TYPE, file)];
    layers[0]["data"] = BASE64_STANDARD.encode(file).into();
    layers[0]["annotations"] = json!({ "org.opencontainers.image.title": path });
    layers.extend(packs.iter().map(|pack| descriptor(PACK_TYPE, pack.sha256, pack.size)));
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": FILE_TYPE,
        "config": describe("application/vnd.oci.empty.v1+json", EMPTY_CONFIG),
        "layers": layers,
    });
    manifest.to_string().into_bytes()
}

pub(super) fn unwrap(manifest: &[u8]) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Layer {
        media_type: String,
        data: Option<String>,
    }

    let Manifest { layers } = serde_json::from_slice(manifest).ok()?;
    let file = layers.into_iter().find(|layer| layer.media_type == FILE_TYPE)?;
    BASE64_STANDARD.decode(file.data?).ok()
}
