//! Finds the image in a folder or an archive, whichever tool saved it.

use std::collections::BTreeMap;
use std::io;

use serde::Deserialize;

use super::blob::{Blob, unusable};
use super::digests::BlobDigest;
use super::documents::{Config, Descriptor, DockerSaveManifest, Manifest};
use super::local::Files;
use super::resolve::{Resolved, Resolver};
use super::{about, invalid};
use crate::files::head;

const MANIFEST: &str = "manifest.json";
const INDEX: &str = "index.json";
const OCI_MARK: &str = "oci-layout";
const REPOSITORIES: &str = "repositories";
const SKOPEO_MARK: &[u8] = b"Directory Transport Version:";
/// Docker itself stops at about half of this.
const MAX_LEGACY_LAYERS: usize = 256;

/// `None` if the files are no container image. `tag` chooses among several.
pub(super) fn find(files: &Files, tag: Option<&str>) -> io::Result<Option<Resolved>> {
    let mut resolver = Resolver::new(files);
    let list = Blob::named(MANIFEST);
    // A root file system may have a file of that name too, with something else in it.
    let saved = list.parse::<Vec<DockerSaveManifest>>(files.open(MANIFEST));
    let is_layout = files.has(OCI_MARK);
    let version = files.open("version").and_then(|file| head(file, SKOPEO_MARK.len() as u64));
    let found = match saved {
        Ok(saved) if !saved.is_empty() => match docker_save(&mut resolver, saved, tag)? {
            // Docker lists only its own platform there, and the others in the index.
            None if is_layout => oci_layout(&mut resolver, files, tag)?,
            found => found,
        },
        _ if is_layout => oci_layout(&mut resolver, files, tag)?,
        _ if version.is_ok_and(|text| text == SKOPEO_MARK) => match tag {
            Some(tag) => Err(invalid(format!("it has no tags, so leave out the tag {tag:?}")))?,
            None => resolver.manifest(&list)?,
        },
        _ if !has_only_parts(files)? => return Ok(None),
        Err(why) if files.has(MANIFEST) => return Err(why),
        _ if files.has(REPOSITORIES) => legacy(&mut resolver, files, tag)?,
        _ => {
            return Err(invalid(
                "it holds the parts of a container image, but no list of them; save it again, by name",
            ));
        }
    };
    found.map(Some).ok_or_else(|| resolver.refusal())
}

/// Whether there is nothing at the top but what images are saved as.
fn has_only_parts(files: &Files) -> io::Result<bool> {
    let lists = [MANIFEST, INDEX, REPOSITORIES];
    let names = files.top_names()?;
    let is_part = |name: &&String| *name == "blobs" || digest_in(name).is_some();
    let has_list = names.iter().any(|name| lists.contains(&name.as_str()));
    let has_layer = || names.iter().any(|name| files.has(&format!("{name}/layer.tar")));
    let (parts, others): (Vec<_>, Vec<_>) = names.iter().partition(is_part);
    Ok(!parts.is_empty()
        && others.iter().all(|name| lists.contains(&name.as_str()))
        && (has_list || has_layer()))
}

/// The digest that a file is named after, as in `sha256:HEX`, `HEX.json` or `blobs/sha256/HEX`.
fn digest_in(path: &str) -> Option<BlobDigest> {
    let stem = path.rsplit(['/', ':']).next()?.split('.').next()?;
    format!("sha256:{stem}").try_into().ok()
}

fn docker_save(
    resolver: &mut Resolver,
    saved: Vec<DockerSaveManifest>,
    tag: Option<&str>,
) -> io::Result<Option<Resolved>> {
    let entries = saved.into_iter().map(|image| (image.repo_tags.clone(), image));
    choose(entries.collect(), tag, |image| {
        // The configuration is named after its digest, and holds those of the layers.
        let config = Blob { digest: digest_in(&image.config), ..Blob::named(&image.config) };
        resolver.config(&config, image.layers.iter().map(|path| Blob::named(path)).collect())
    })
}

fn oci_layout(
    resolver: &mut Resolver,
    files: &Files,
    tag: Option<&str>,
) -> io::Result<Option<Resolved>> {
    let index: Manifest = Blob::named(INDEX).parse(files.open(INDEX))?;
    let entries = index.manifests.into_iter().flatten();
    let entries = entries.map(|entry| (Descriptor::names(&entry), entry));
    choose(entries.collect(), tag, |entry| resolver.entry(entry))
}

/// Docker's layout before 1.10: a folder for each layer, which names its parent. It has no digests.
fn legacy(
    resolver: &mut Resolver,
    files: &Files,
    tag: Option<&str>,
) -> io::Result<Option<Resolved>> {
    let open = |path: &str| match files.leads_outside(path) {
        true => Err(invalid("it is a link to a file outside the image")),
        false => files.open(path),
    };
    let names = Blob::named(REPOSITORIES).json(open(REPOSITORIES))?;
    let names = BTreeMap::<String, BTreeMap<String, String>>::deserialize(names);
    let mut tops = BTreeMap::<String, Vec<String>>::new();
    for (name, tags) in names.map_err(unusable).map_err(about(REPOSITORIES))? {
        for (tag, id) in tags {
            tops.entry(id).or_default().push(format!("{name:.255}:{tag}"));
        }
    }
    let read = |id: &str| -> io::Result<(Config, Blob)> {
        let layer = Blob::named(&format!("{id}/layer.tar"));
        open(&layer.name).map_err(about(&layer.name))?;
        let config = Blob::named(&format!("{id}/json"));
        Ok((config.parse(open(&config.name))?, layer))
    };
    let mut count = 0;
    choose(tops.into_iter().map(|(id, names)| (names, id)).collect(), tag, |top| {
        let (config, layer) = read(&top)?;
        let mut layers = vec![(layer, None)];
        let mut parent = config.parent.clone();
        while !parent.is_empty() {
            count += 1;
            if count >= MAX_LEGACY_LAYERS {
                return Err(invalid("its layers are in a circle, or more than 256"));
            }
            let (below, layer) = read(&parent)?;
            layers.insert(0, (layer, None));
            parent = below.parent;
        }
        resolver.image(&top, config, layers)
    })
}

/// The image that suits hosts best among those that `tag` names, which is a whole name or the part
/// after its colon. Entries may be one image's platforms, or its names, but never two images.
fn choose<T>(
    mut entries: Vec<(Vec<String>, T)>,
    tag: Option<&str>,
    mut resolve: impl FnMut(T) -> io::Result<Option<Resolved>>,
) -> io::Result<Option<Resolved>> {
    let known = entries.iter().flat_map(|(names, _)| names).take(8);
    let known = Vec::from_iter(known.map(|name| format!("{name:.80}"))).join(", ");
    let refuse = |why: &str| match known.is_empty() {
        true => invalid(format!("{why}; save one image, by its name")),
        false => invalid(format!("{why}; add :TAG to its path, with one of: {known}")),
    };
    if let Some(tag) = tag {
        let fits = |name: &String| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        entries.retain(|(names, _)| names.iter().any(fits));
    }
    if entries.is_empty() {
        return Err(refuse(
            &tag.map_or("it holds no image".into(), |tag| format!("it holds no image {tag:?}")),
        ));
    }
    let mut named = entries.iter().map(|(names, _)| names).filter(|names| !names.is_empty());
    let has_one_name = named.next().is_none_or(|first| named.all(|names| names == first));
    let count = entries.len();
    let images = entries.into_iter().filter_map(|(_, entry)| resolve(entry).transpose());
    let mut images = images.collect::<io::Result<Vec<_>>>()?;
    images.sort_by_key(|image| image.fit);
    let is_one = images.first().is_none_or(|best| match has_one_name {
        true => images.iter().all(|image| image.id == best.id || image.fit != best.fit),
        false => images.len() == count && images.iter().all(|image| image.id == best.id),
    });
    if is_one { Ok(images.into_iter().next()) } else { Err(refuse("it holds several images")) }
}
