//! Finds the trees on the host that a release's own can be worked out from.

use std::sync::Arc;

use rekindle_disk::os::HostFile;
use rekindle_disk::repairer::{FindRelatives, TreeFiles};
use rekindle_format::TreeId;

use crate::admission::Release;
use crate::state::{DomainState, content_of};

/// For a host that has skipped the parent: so many of the image's releases, the nearest first.
const MAX_OTHER_VERSIONS: usize = 3;

pub(super) fn of(release: &Release) -> FindRelatives {
    let own = release.state.clone();
    let public = release.public.clone();
    let parent = release.disk.parent;
    let name = release.manifest.name.clone();
    let version = release.manifest.version;
    let streams = release.manifest.streams.iter();
    let stream =
        streams.filter(|(_, it)| **it == release.disk).map(|(name, _)| name.clone()).next();
    Box::new(move || {
        let domains = || [&own].into_iter().chain(public.iter().filter(|it| !it.has_decrypted()));
        let of_parent = parent.and_then(|id| domains().find_map(|domain| open(domain, id)));
        let mut versions =
            Vec::from_iter(own.versions(&name).into_iter().filter(|it| *it != version));
        versions.sort_by_key(|other| other.abs_diff(version));
        let others = versions.into_iter().take(4 * MAX_OTHER_VERSIONS).filter_map(|other| {
            let id = own.release(&name, other)?.streams.get(stream.as_ref()?)?.tree_id();
            open(&own, Some(id).filter(|id| Some(*id) != parent)?)
        });
        of_parent.into_iter().chain(others.take(MAX_OTHER_VERSIONS)).collect()
    })
}

fn open(domain: &DomainState, id: TreeId) -> Option<TreeFiles> {
    let [tree, index] = [domain.tree(content_of(&id)), domain.index(&id)]
        .map(|file| file.open_existing().map(|file| Arc::new(HostFile::new(file))));
    TreeFiles::new(id, tree?, index?).ok()
}
