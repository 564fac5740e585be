//! Lists and removes the releases that the host knows.

use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

use rekindle_format::{Digest, Manifest, Signed, layout};
use rekindle_proto::{DiskStatus, ImageStatus, Refusal, ReleaseName, Removal, Removed};
use rekindle_trust::Domain;

use crate::cache::Entry;
use crate::journal;
use crate::state::{DomainState, State, content_id};

pub(crate) fn list(state: &State, domain: &Domain) -> Vec<ImageStatus> {
    let state = state.domain(domain);
    let status = |(release, manifest): (ReleaseName, Manifest)| {
        let disk = manifest.main_stream()?;
        let last_used = state.content(disk).last_used;
        let last_used = last_used.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(ImageStatus {
            release,
            size: disk.size,
            stored_bytes: contents(&state, &manifest).map(|(_, entry)| entry.bytes).sum(),
            whole: journal::is_whole(&state, disk),
            last_used: last_used.map(|since| since.as_secs()),
            id: None,
            channels: Vec::new(),
            expires: None,
            expiring: false,
            revoked: None,
        })
    };
    releases(&state, domain).into_iter().filter_map(status).collect()
}

/// Deletes releases and the files that only they use. The floors stay, and so do the disk files
/// that an operator named.
pub(crate) fn remove(
    state: &State,
    domains: &[Domain],
    removal: &Removal,
    in_use: &[DiskStatus],
) -> Result<Removed, Refusal> {
    let mut removed = Removed::default();
    for domain in domains {
        let state = state.domain(domain);
        let is_meant = |release: &ReleaseName| {
            release.name == removal.name
                && removal.version.is_none_or(|version| version == release.version)
        };
        let (going, staying): (Vec<_>, Vec<_>) =
            releases(&state, domain).into_iter().partition(|(release, _)| is_meant(release));
        let needed = staying.iter().flat_map(|(_, manifest)| contents(&state, manifest));
        let mut spared: BTreeSet<_> = needed.map(|(id, _)| id).collect();
        // All are locked first, so that a refusal leaves everything as it was.
        let mut locked = Vec::new();
        for (release, manifest) in &going {
            let why =
                format!("{}:{} is in use; stop what uses it first", release.name, release.version);
            if in_use.iter().any(|disk| disk.release == *release && !disk.drives.is_empty()) {
                return Err(Refusal::failed(why));
            }
            for (_, entry) in contents(&state, manifest).filter(|(id, _)| spared.insert(*id)) {
                locked.push((entry.lock().ok_or_else(|| Refusal::failed(&why))?, entry));
            }
        }
        removed.freed_bytes +=
            locked.into_iter().map(|(lock, entry)| entry.delete(lock)).sum::<u64>();
        for (release, _) in going {
            state.signed(&layout::release(&release.name, release.version)).remove();
            removed.versions.push(release.version);
        }
    }
    if removed.versions.is_empty() {
        let version = removal.version.map(|version| format!(":{version}")).unwrap_or_default();
        return Err(Refusal::failed(format!(
            "the host has no {}{version}; see `rekindle status`",
            removal.name
        )));
    }
    Ok(removed)
}

/// What the host may hold of a release: its streams, and its unpacked boot files.
fn contents(state: &DomainState, manifest: &Manifest) -> impl Iterator<Item = (Digest, Entry)> {
    let streams =
        manifest.streams.values().map(|stream| (content_id(stream), state.content(stream)));
    streams.chain(manifest.boot.iter().map(|boot| (boot.content_id(), state.boot_content(boot))))
}

/// Those whose stored manifest is intact, whoever signed it, in order.
fn releases(state: &DomainState, domain: &Domain) -> Vec<(ReleaseName, Manifest)> {
    let read = |bytes: Vec<u8>| {
        let (manifest, _) = Signed::<Manifest>::parse(&bytes).ok()?.verify(|_| true).ok()?;
        let release = ReleaseName {
            domain: domain.name().to_owned(),
            name: manifest.name.clone(),
            version: manifest.version,
        };
        Some((release, manifest))
    };
    let mut releases: Vec<_> =
        state.releases().iter().filter_map(|hint| read(hint.read()?)).collect();
    releases.sort_by(|one, other| one.0.cmp(&other.0));
    releases
}
