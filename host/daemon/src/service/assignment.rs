//! Opens and claims the files of an admitted release for one client.

use std::fmt::Display;
use std::fs::File;

use rekindle_disk::Storage;
use rekindle_disk::drive::Target;
use rekindle_disk::protocol::{OpenRequest, Purpose, Refusal};
use rekindle_disk::worker::{Client, Sharing};
use rekindle_format::ReleaseKind;

use super::host::Host;
use super::listener::Caller;
use crate::admission::Release;
use crate::disk_file::{DiskFile, ownership};
use crate::state::{content_id, locks};
use crate::worker::Assignment;

pub(crate) fn assign(
    host: &Host,
    request: &OpenRequest,
    caller: Caller,
) -> Result<Assignment, Refusal> {
    let (lookup, release) = host.admit(request, caller.grant.as_deref())?;
    // From here on the image's files are not evicted.
    let tree = release.state.use_content(content_id(&release.disk)).map_err(Refusal::failed)?;
    if request.is_drive {
        locks::mark_guest(&tree);
    }
    lookup.store_again(&release);
    let (disk, [disk_file, claim]) = open_disk(host, request, &release)?;
    if request.purpose == Purpose::Start {
        lookup.raise_floor(&release)?;
    }
    let sharing = match (request.takes_lenders, &caller.grant) {
        (false, _) => Sharing::Nothing,
        (true, Some(_)) => Sharing::OwnName,
        (true, None) => Sharing::Domain,
    };
    // A clone that is running has mapped an earlier pool as its RAM, and can map no other.
    let is_running_clone = release.kind() == ReleaseKind::Snapshot && request.is_reconnection();
    let is_running = matches!(request.purpose, Purpose::Start | Purpose::Continue);
    let client = Client {
        takes_pool: request.takes_pool && request.is_drive && is_running && !is_running_clone,
        sharing: disk.is_managed.then_some(sharing),
        opened: host.admitter.describe(&release, disk.path.clone()),
        drive_pid: request.is_drive.then_some(caller.pid),
        guard: Box::new((claim, tree.try_clone().map_err(Refusal::failed)?, caller)),
        files: [disk_file, tree],
    };
    let disk = request.purpose.writes_disk().then_some(disk);
    Ok(Assignment { release, origins: lookup.origins, disk, client })
}

/// With one claim for the client, which may outlive the daemon, and one for the daemon's writes.
pub(crate) fn open_disk(
    host: &Host,
    request: &OpenRequest,
    release: &Release,
) -> Result<(DiskFile, [File; 2]), Refusal> {
    let writes = request.purpose.writes_disk();
    let managed = release.state.disk(content_id(&release.disk));
    let path = request.disk.as_deref().unwrap_or(&managed.path);
    let subject = format!("cannot use {path:?} as its disk file");
    let failed = |why: &dyn Display| Refusal::failed(why).about(&subject);
    let disk = match &request.disk {
        Some(path) => DiskFile::named(path, writes),
        None => DiskFile::managed(&managed, writes),
    };
    let disk = disk.map_err(|why| failed(&why))?;
    if writes {
        disk.check_fits(release.disk.size).map_err(|why| failed(&why))?;
    }
    let is_foreign = writes && !disk.is_managed && disk.file.is_writable();
    let must_wipe = is_foreign
        && check_named_disk(host, request, release, &disk).map_err(|why| why.about(&subject))?;
    let claim = || if writes { disk.claim(release) } else { disk.file.reopen() };
    let claims = [claim().map_err(|why| failed(&why))?, claim().map_err(|why| failed(&why))?];
    if must_wipe {
        disk.file.size().and_then(|size| disk.file.zero(0, size)).map_err(|why| failed(&why))?;
    }
    if is_foreign {
        // Without it, the file has to be recognized by its blocks next time.
        let _ = ownership::record(&host.state, &disk, release);
    } else if writes && !disk.is_managed {
        ownership::note_unchecked(&disk, release);
    }
    if writes {
        disk.extend(release.disk.size);
    }
    Ok((disk, claims))
}

/// Refuses a file that is not the host's to write. True if it holds another tenant's blocks.
fn check_named_disk(
    host: &Host,
    request: &OpenRequest,
    release: &Release,
    disk: &DiskFile,
) -> Result<bool, Refusal> {
    if disk.is_claimed_for(release) {
        return Ok(false);
    }
    let record = ownership::find(&host.state, disk);
    if !request.overwrite && !record.as_ref().is_some_and(|(_, healed)| healed.is_certain()) {
        let daemon = Target { socket: host.socket.clone(), request: request.clone() };
        let recognized = ownership::recognize(&host.state, disk, release, &daemon);
        // Another client may have begun to heal it meanwhile.
        recognized.or_else(|why| disk.is_claimed_for(release).then_some(()).ok_or(why))?;
    }
    let Some((domain, healed)) = record else { return Ok(false) };
    let may_pass = healed.may_pass_to(&domain, release);
    let is_replaced = healed.content != content_id(&release.disk) || !may_pass;
    let tenants = host.admitter.tenants();
    let former = tenants.domains().find(|it| it.name() == domain.name());
    if let Some(former) = former.filter(|_| is_replaced && !request.overwrite) {
        host.retention.preserve(former, healed.content, request)?;
    }
    Ok(!may_pass)
}
