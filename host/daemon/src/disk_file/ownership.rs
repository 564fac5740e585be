//! Decides whether a file that the operator named may be healed into, which destroys what it holds.
//!
//! It may if it is blank, if this host has healed it before, or if it holds a release of the image.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Instant, UNIX_EPOCH};

use rekindle_disk::Storage;
use rekindle_disk::config::Period;
use rekindle_disk::drive::Target;
use rekindle_disk::os::{HostFile, TimeoutStorage};
use rekindle_disk::overlay::{Overlay, OverlayError};
use rekindle_disk::protocol::{OpenRequest, Purpose, Refusal};
use rekindle_format::{BLOCK_SIZE, Digest, ImageName, ImageRef, Selector, is_zero, layout};
use rekindle_trust::Domain;
use serde::{Deserialize, Serialize};

use super::DiskFile;
use crate::admission::Release;
use crate::state::{DomainState, State, content_id, known_disks};

/// So many versions on either side of the release are compared with a file.
const EARLIER_VERSIONS: u64 = 32;
const LATER_VERSIONS: u64 = 4;
const CHUNK: usize = 1 << 20;

/// Files in a device's folder of sysfs that tell it from another under the same number.
const DEVICE_NAMES: [&str; 6] =
    ["wwid", "device/wwid", "serial", "device/serial", "dm/uuid", "md/uuid"];

/// What the host last healed into a named disk file.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnershipRecord {
    identity: Identity,
    name: ImageName,
    pub(crate) content: Digest,
}

/// Tells a file from another at the same path.
#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    text: String,
    /// False if it is only a number that may be given out again.
    is_unique: bool,
}

impl OwnershipRecord {
    /// Whether the file with this record is beyond doubt the one that was healed.
    pub(crate) fn is_certain(&self) -> bool {
        self.identity.is_unique
    }

    /// Whether a guest of `release` may draw on these blocks. The keys that are in no named domain
    /// have one name space, so a name that passes from one to another stays the same image.
    pub(crate) fn may_pass_to(&self, from: &DomainState, release: &Release) -> bool {
        let names = [from.name(), release.domain.name()];
        names[0] == names[1]
            || names.into_iter().all(Domain::is_of_one_key) && self.name == release.manifest.name
    }
}

/// The record of this very file, and the domain that has it.
pub(crate) fn find(state: &State, disk: &DiskFile) -> Option<(DomainState, OwnershipRecord)> {
    let identity = identity(&disk.file.file().metadata().ok()?);
    state.domains().into_iter().find_map(|domain| {
        let record = domain.disk_record(known_disks::id_of(&disk.path), "healed");
        let healed: OwnershipRecord = record.read_json()?;
        (healed.identity == identity).then_some((domain, healed))
    })
}

/// Before the first write to `disk`. Other domains no longer look for their blocks in it.
pub(crate) fn record(state: &State, disk: &DiskFile, release: &Release) -> io::Result<()> {
    let id = known_disks::id_of(&disk.path);
    for other in state.domains().iter().filter(|domain| domain.name() != release.domain.name()) {
        other.disk_record_files(id).iter().for_each(|path| drop(fs::remove_file(path)));
    }
    let healed = OwnershipRecord {
        identity: identity(&disk.file.file().metadata()?),
        name: release.manifest.name.clone(),
        content: content_id(&release.disk),
    };
    release.state.disk_record(id, "healed").replace(&serde_json::to_vec(&healed)?)
}

/// For a file that is only read, and so has not been checked. It must not pass for one of format 1.
pub(crate) fn note_unchecked(disk: &DiskFile, release: &Release) {
    let [path, healed] =
        ["path", "healed"].map(|it| release.state.disk_record(known_disks::id_of(&disk.path), it));
    if !path.path.exists() {
        let _ = healed.create();
    }
}

/// For a file that has no certain record. `daemon` is this daemon's own socket, and the client's request.
pub(crate) fn recognize(
    state: &State,
    disk: &DiskFile,
    release: &Release,
    daemon: &Target,
) -> Result<(), Refusal> {
    let deadline = Instant::now() + daemon.request.timeout.0;
    let file = TimeoutStorage::wrap(disk.file.clone());
    let refuse = |what: &str| {
        let name = &release.manifest.name;
        let advice = "name another file, or add --overwrite (`overwrite` in a drive's image)";
        Err(Refusal::failed(format!("{what}, and is no release of {name}; {advice}")))
    };
    if !matches!(
        Overlay::binding_of(&*file),
        Err(OverlayError::NotAnOverlay | OverlayError::CutShort(_) | OverlayError::Io(_))
    ) {
        return refuse("it is an overlay");
    }
    if was_healed_in_format_1(state, disk) {
        return Ok(());
    }
    let what =
        match is_blank(&HostFile::new(disk.file.reopen().map_err(Refusal::failed)?), deadline) {
            Ok(true) => return Ok(()),
            Ok(false) => "it holds data".to_owned(),
            Err(why) => format!("it may hold data ({why})"),
        };
    let holds = |version, timeout| {
        let image =
            ImageRef { name: release.manifest.name.clone(), selector: Selector::Version(version) };
        let request = OpenRequest {
            domain: Some(release.domain.name().to_owned()),
            origins: daemon.request.origins.clone(),
            timeout,
            ..OpenRequest::new(image, Purpose::Identify)
        };
        let target = Target { socket: daemon.socket.clone(), request };
        rekindle_disk::drive::holds_release(&target, &*file, disk.file.is_device())
    };
    let version = release.manifest.version;
    if holds(version, daemon.request.timeout)? {
        return Ok(());
    }
    let known = release.state.versions(&release.manifest.name);
    let earlier = (version.saturating_sub(EARLIER_VERSIONS)..version).rev();
    let guessed =
        earlier.chain(version + 1..=version + LATER_VERSIONS).filter(|it| !known.contains(it));
    for other in known.iter().rev().copied().filter(|it| *it != version).chain(guessed) {
        let left = deadline.saturating_duration_since(Instant::now());
        let outcome = (!left.is_zero()).then(|| holds(other, Period(left)));
        if !known.contains(&other) {
            // The host was not asked for it, so its status does not list it.
            release.state.signed(&layout::release(&release.manifest.name, other)).remove();
        }
        if outcome == Some(Ok(true)) {
            return Ok(());
        }
    }
    refuse(&what)
}

/// A state folder of format 1 has only the path, noted when the file was there.
fn was_healed_in_format_1(state: &State, disk: &DiskFile) -> bool {
    let id = known_disks::id_of(&disk.path);
    let created = disk.file.file().metadata().and_then(|found| found.created()).ok();
    state.domains().iter().any(|domain| {
        let noted =
            domain.disk_record(id, "path").path.metadata().and_then(|found| found.modified());
        !domain.disk_record(id, "healed").path.exists()
            && known_disks::path(domain, id).is_some_and(|path| path == disk.path)
            && created.zip(noted.ok()).is_some_and(|(created, noted)| created <= noted)
    })
}

fn is_blank(file: &dyn Storage, deadline: Instant) -> io::Result<bool> {
    let mut buffer = vec![0; CHUNK];
    let mut offset = file.next_data(0);
    while offset != u64::MAX {
        match file.read(&mut buffer, offset)? {
            0 => break,
            count if !buffer[..count].chunks(BLOCK_SIZE).all(is_zero) => return Ok(false),
            count => offset = file.next_data(offset + count as u64),
        }
        if Instant::now() >= deadline {
            return Err(io::Error::other("it was not read to its end by the deadline"));
        }
    }
    Ok(true)
}

/// Inode numbers are used again, and devices change their numbers.
fn identity(found: &Metadata) -> Identity {
    if found.is_file() {
        let created = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let text = format!("{} {}", found.ino(), created.unwrap_or_default().as_nanos());
        return Identity { text, is_unique: created.is_some() };
    }
    let device = format!("{}:{}", rustix::fs::major(found.rdev()), rustix::fs::minor(found.rdev()));
    // A partition's folder lies in that of its disk.
    let read = |name: &str| {
        let in_folder =
            |folder| fs::read_to_string(format!("/sys/dev/block/{device}/{folder}/{name}"));
        let text = in_folder(".").or_else(|_| in_folder("..")).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let backing = read("loop/backing_file").and_then(|path| fs::metadata(path).ok());
    let whole = match (backing.filter(Metadata::is_file), DEVICE_NAMES.into_iter().find_map(read)) {
        (Some(file), _) => identity(&file),
        (None, name) => {
            Identity { is_unique: name.is_some(), text: name.unwrap_or(device.clone()) }
        }
    };
    let [start, offset] = ["start", "loop/offset"].map(|name| read(name).unwrap_or_default());
    Identity { text: format!("{} {start} {offset}", whole.text), ..whole }
}
