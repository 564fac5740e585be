//! Checks that a snapshot's files belong together, and finds its drives' releases in the repository.

use std::path::Path;

use rekindle_format::overlay::{Header, layout};
use rekindle_format::snapshot::{self, DriveRelease, MEMORY_STREAM, STATE_STREAM, Snapshot};
use rekindle_format::{Base, Digest};
use rekindle_repo::Repository;

use super::contents::Contents;
use crate::source::{ChangeDetector, Disk};
use crate::{BuildError, PublishOptions};

pub(super) fn open(
    options: &PublishOptions,
    repository: &Repository,
    changes: &mut ChangeDetector,
) -> Result<Contents, BuildError> {
    let path = &options.source;
    let refuse = |why: String| BuildError::bad_source(path, why);
    let state = Disk::open(path)?;
    let size = state.geometry().size();
    let mut bytes = vec![0; size.min(snapshot::MAX_SIZE) as usize];
    state.read_bytes(0, &mut bytes).map_err(|why| refuse(why.to_string()))?;
    if size > snapshot::MAX_SIZE && bytes.starts_with(snapshot::MAGIC.as_bytes()) {
        let limit = snapshot::MAX_SIZE >> 20;
        return Err(refuse(format!("the limit for a state file is {limit} MiB; take it anew")));
    }
    let snapshot: Snapshot = Snapshot::decode(&bytes).map_err(|why| refuse(why.to_string()))?;
    snapshot.check_limits(&snapshot.machine["config"], snapshot.memory_size).map_err(refuse)?;
    let Some(memory_path) = &options.memory else {
        return Err(refuse("it is a snapshot's state; name its memory file with --memory".into()));
    };
    changes.add_file(memory_path);
    let memory = Disk::open(memory_path)?;
    let has = memory.geometry().size();
    let needs = snapshot.memory_size;
    if has != needs {
        let why = format!("it has {has} bytes, and the snapshot's memory has {needs}");
        return Err(BuildError::bad_source(memory_path, why));
    }

    let mut contents = Contents::default();
    contents.streams.push((MEMORY_STREAM.to_owned(), memory.into()));
    contents.streams.push((STATE_STREAM.to_owned(), state.into()));
    if snapshot.is_diff {
        let warning = "it is a diff snapshot, and resumes only if its memory file has been merged";
        contents.warnings.push(warning.to_owned());
    }
    for drive in &snapshot.drives {
        let Some(release) = &drive.release else {
            let id = &drive.id;
            contents
                .warnings
                .push(format!("drive {id} is plain, so each host must supply its file"));
            continue;
        };
        let base =
            find(release, repository, options, &mut contents.warnings)?.ok_or_else(|| {
                let DriveRelease { name, version, .. } = release;
                refuse(format!(
                    "its drive {} needs {name}:{version}; mirror that here first",
                    drive.id
                ))
            })?;
        if *contents.base.get_or_insert_with(|| base.clone()) != base {
            contents.warnings.push(format!("it needs {base} too; pin that, or it may be pruned"));
        }
        if let Some(identity) = release.layer {
            let layer_path = drive.layer_path(path);
            changes.add_file(&layer_path);
            let layer = open_layer(&layer_path, identity)?;
            contents.streams.push((drive.layer_stream(), layer.into()));
        }
    }
    Ok(contents)
}

fn find(
    release: &DriveRelease,
    repository: &Repository,
    options: &PublishOptions,
    warnings: &mut Vec<String>,
) -> Result<Option<Base>, BuildError> {
    let name = release.name.clone();
    let version = release.version;
    let found = repository.release(&name, version)?.filter(|(_, manifest)| {
        let Ok(manifest) = options.identities.unseal(manifest) else {
            // Each host compares them as it resumes.
            warnings.push(format!(
                "{name}:{version} is encrypted, and was not compared with the drive"
            ));
            return true;
        };
        manifest.disks().any(|(_, disk)| disk.root_hash == release.root_hash)
    });
    Ok(found.map(|(signed, _)| Base { name, version, release: signed.id() }))
}

fn open_layer(path: &Path, identity: Digest) -> Result<Disk, BuildError> {
    let disk = Disk::open(path)?;
    let size = disk.geometry().size();
    let mut head = vec![0; size.min(layout::HEAD_BYTES) as usize];
    disk.read_bytes(0, &mut head).map_err(|why| BuildError::bad_source(path, why))?;
    let header = Header::decode(&head).and_then(|it| it.directory(&head, size).map(|_| it));
    match header.map_err(|why| BuildError::bad_source(path, why))?.identity() == identity {
        true => Ok(disk),
        false => Err(BuildError::bad_source(path, "it belongs to another snapshot")),
    }
}
