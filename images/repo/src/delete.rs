//! Deletes a channel, a release or a whole image. The packs are left for `prune`, which knows
//! what else needs them.
//!
//! The tombstone is written first, then the channels go, and then the releases from the newest
//! down. So it can be killed at any point, and repeated.

use std::collections::HashSet;
use std::slice;

use rekindle_format::{ChannelName, ImageName, Manifest, Selector, layout};
use serde::Serialize;

use crate::error::{RepositoryError, Result};
use crate::{Activity, Repository, Tombstone};

#[derive(Clone, Debug, Serialize)]
pub struct DeleteReport {
    pub name: ImageName,
    pub channels: Vec<ChannelName>,
    pub versions: Vec<u64>,
    /// As `NAME:VERSION`: the releases that stay, and keep packs of the deleted ones from `prune`.
    pub shared_with: Vec<String>,
}

/// Without a `selector`, all of the image.
pub fn delete(
    repository: &Repository,
    name: &ImageName,
    selector: Option<&Selector>,
    mut progress: impl FnMut(Activity),
) -> Result<DeleteReport> {
    // Taking the lock creates files, which a mistyped name should not leave behind.
    repository.images(slice::from_ref(name))?;
    let writer = repository.lock(name, || progress(Activity::Waiting(name)))?;
    let mut channels = Vec::from_iter(repository.channels(name)?.into_iter().map(|(_, it)| it));
    let mut versions = repository.versions(name)?;
    match selector {
        None => {}
        Some(Selector::Channel(channel)) => {
            channels.retain(|it| it.channel == *channel);
            versions.clear();
        }
        Some(&Selector::Version(version)) => {
            channels.retain(|it| it.version == version);
            if !channels.is_empty() {
                let names =
                    Vec::from_iter(channels.iter().map(|it| format!("{name}:{}", it.channel)));
                let why = format!(
                    "the channel {} points to it; move or delete that first",
                    names.join(", ")
                );
                return Err(RepositoryError::InUse { name: name.clone(), version, why });
            }
            versions.retain(|it| *it == version);
        }
    }
    if let Some(selector) = selector.filter(|_| channels.is_empty() && versions.is_empty()) {
        return Err(repository.missing(format!("{name}:{selector}")));
    }
    let staying = staying(repository, name, &versions)?;
    check_unneeded(repository, name, &versions, &staying)?;

    let sequence = channels.iter().map(|channel| channel.sequence).max().unwrap_or(0);
    let mut tombstone = Tombstone { sequence, ..Tombstone::default() };
    let mut packs = HashSet::new();
    for &version in &versions {
        let manifest = match repository.release(name, version) {
            // Deleting is how to be rid of one.
            Err(RepositoryError::Damaged { .. }) => None,
            release => release?.map(|(_, manifest)| manifest),
        };
        packs.extend(manifest.iter().flat_map(|it| &it.packs.0).map(|pack| pack.sha256));
        let min_version = manifest.as_ref().map_or(0, |manifest| manifest.min_version);
        let encrypted = manifest.is_none_or(|manifest| manifest.sealed.is_some());
        tombstone = tombstone.merge(Tombstone { version, min_version, sequence, encrypted });
    }
    writer.add_to_tombstone(tombstone)?;
    for channel in &channels {
        writer.retire(channel.version, crate::os::now())?;
        writer.delete(&layout::channel(name, &channel.channel))?;
    }
    for &version in versions.iter().rev() {
        writer.delete(&layout::release(name, version))?;
        writer.delete(&layout::retirement(name, version))?;
    }
    let channels = channels.into_iter().map(|channel| channel.channel).collect();
    let sharers =
        staying.iter().filter(|it| it.packs.0.iter().any(|it| packs.contains(&it.sha256)));
    let shared_with = sharers.map(|it| format!("{}:{}", it.name, it.version)).collect();
    Ok(DeleteReport { name: name.clone(), channels, versions, shared_with })
}

/// The releases that stay, and may need something of those that are `going`.
fn staying(repository: &Repository, name: &ImageName, going: &[u64]) -> Result<Vec<Manifest>> {
    let mut staying = Vec::new();
    if going.is_empty() {
        return Ok(staying);
    }
    for other in [name.clone()].into_iter().chain(repository.names(&layout::dependents(name))?) {
        for version in repository.versions(&other)? {
            if other != *name || !going.contains(&version) {
                staying.extend(repository.release(&other, version)?.map(|(_, found)| found));
            }
        }
    }
    Ok(staying)
}

/// Refuses a version that is pinned, or that a release which stays cannot be used without.
fn check_unneeded(
    repository: &Repository,
    name: &ImageName,
    going: &[u64],
    staying: &[Manifest],
) -> Result<()> {
    let refuse = |version, why| Err(RepositoryError::InUse { name: name.clone(), version, why });
    if let Some(pinned) =
        repository.numbers(&layout::pins(name))?.iter().find(|it| going.contains(it))
    {
        return refuse(*pinned, "it is pinned; unpin it first".to_owned());
    }
    for Manifest { name: other, version, base, .. } in staying {
        if let Some(base) =
            base.as_ref().filter(|it| it.name == *name && going.contains(&it.version))
        {
            let why = format!("{other}:{version} cannot be used without it; delete that first");
            return refuse(base.version, why);
        }
    }
    Ok(())
}
