//! Lists and removes the releases that the host knows.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use rekindle_disk::protocol::{DiskStatus, ImageStatus, Refusal, ReleaseName, Removal, Removed};
use rekindle_disk::space::Item;
use rekindle_format::{Manifest, layout};
use rekindle_trust::Domain;

use super::cache::Content;
use super::{DomainState, State, content_id, journal, kept_overlays};

const MAX_OVERLAYS_LISTED: usize = 16;

pub(crate) fn list(state: &State, domain: &Domain) -> Vec<ImageStatus> {
    let state = state.domain(domain);
    let status = |(release, manifest): (ReleaseName, Manifest)| {
        let disk = manifest.main_stream()?;
        let last_used = Content::new(&state, content_id(disk)).last_used();
        let last_used = last_used.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(ImageStatus {
            release,
            size: disk.size,
            stored_bytes: Content::ids_of(&manifest)
                .map(|id| Content::new(&state, id).bytes())
                .sum(),
            whole: journal::is_release_whole(&state, &manifest),
            last_used: last_used.map(|since| since.as_secs()),
            id: None,
            channels: Vec::new(),
            expires: None,
            expiring: false,
            revoked: None,
            overlays: overlays(&state, &manifest).take(MAX_OVERLAYS_LISTED).collect(),
        })
    };
    releases(&state).into_iter().filter_map(status).collect()
}

/// Deletes releases and the files that only they use. The floors stay, and so do the disk files
/// that an operator named.
pub(crate) fn remove(
    state: &State,
    domains: &[Domain],
    removal: &Removal,
    in_use: &[DiskStatus],
) -> Result<Removed, Refusal> {
    state.sweeper.sweep();
    let mut removed = Removed::default();
    for domain in domains {
        remove_from(&state.domain(domain), removal, in_use, &mut removed)?;
    }
    if removed.versions.is_empty() {
        let version = removal.version.map(|version| format!(":{version}")).unwrap_or_default();
        return Err(Refusal::failed(format!(
            "the host has no {}{version}; see `rekindle status`",
            removal.name
        )));
    }
    removed.freed_bytes += state.cache.collect_garbage();
    Ok(removed)
}

fn remove_from(
    state: &DomainState,
    removal: &Removal,
    in_use: &[DiskStatus],
    removed: &mut Removed,
) -> Result<(), Refusal> {
    let is_meant = |release: &ReleaseName| {
        release.name == removal.name && removal.version.is_none_or(|it| it == release.version)
    };
    let (going, staying): (Vec<_>, Vec<_>) =
        releases(state).into_iter().partition(|(release, _)| is_meant(release));
    let mut spared = BTreeSet::from_iter(staying.iter().flat_map(|(_, it)| Content::ids_of(it)));
    // All are locked first, so that a refusal leaves everything as it was.
    let mut locked = Vec::new();
    for (release, manifest) in &going {
        let name = format!("{}:{}", release.name, release.version);
        if let Some(overlay) = overlays(state, manifest).next().filter(|_| !removal.force) {
            return Err(Refusal::failed(format!(
                "the overlay {overlay:?} needs {name}; export and delete it first, or add --force"
            )));
        }
        let is_in_use = || Refusal::failed(format!("{name} is in use; stop what uses it first"));
        if in_use.iter().any(|disk| disk.release == *release && !disk.drives.is_empty()) {
            return Err(is_in_use());
        }
        for id in Content::ids_of(manifest).filter(|id| spared.insert(*id)) {
            let content = Content::new(state, id);
            locked.push((content.lock().ok_or_else(is_in_use)?, content));
        }
    }
    removed.freed_bytes += locked.into_iter().map(|(lock, it)| it.delete(lock)).sum::<u64>();
    for (ReleaseName { name, version, .. }, manifest) in going {
        for content in manifest.disks().map(|(_, disk)| content_id(disk)) {
            kept_overlays::forget(state, content, &name, version);
        }
        state.signed(&layout::release(&name, version)).remove();
        state.outline(&name, version).remove();
        removed.versions.push(version);
    }
    Ok(())
}

/// The kept overlays that start on this very release.
fn overlays(state: &DomainState, manifest: &Manifest) -> impl Iterator<Item = PathBuf> {
    let all = manifest.disks().flat_map(|(_, it)| kept_overlays::on(state, content_id(it)));
    all.filter(|it| it.name == manifest.name && it.version == manifest.version)
        .map(|it| it.place.path)
}

/// In order.
fn releases(state: &DomainState) -> Vec<(ReleaseName, Manifest)> {
    let named = |(_, manifest): (_, Manifest)| {
        let domain = state.name().to_owned();
        (ReleaseName { domain, name: manifest.name.clone(), version: manifest.version }, manifest)
    };
    let mut releases = Vec::from_iter(state.releases().into_iter().map(named));
    releases.sort_by(|one, other| one.0.cmp(&other.0));
    releases
}
