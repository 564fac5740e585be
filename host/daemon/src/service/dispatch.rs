//! Takes a new connection from its first message to its reply, or to the worker of its disk.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::protocol::{
    Connection, Control, Grant, OpenRequest, Opened, Purpose, Refusal, ReleaseInfo, StagingStatus,
    client,
};
use rekindle_format::Selector;

use super::host::Host;
use super::listener::{Caller, Handler};
use super::{assignment, boot_files, reload, status};
use crate::lock;
use crate::state::images;
use crate::worker::Assignment;

/// For a client to send its request, and again to take the reply.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_SIZE: usize = 64 << 10;

pub(crate) fn handler(host: &Arc<Host>) -> Handler {
    let host = host.clone();
    Arc::new(move |connection, caller| serve(&host, connection, caller))
}

fn serve(host: &Arc<Host>, mut connection: Connection, caller: Caller) {
    connection.limit_messages(MAX_REQUEST_SIZE);
    let Ok(first) = connection.exchange(Instant::now() + EXCHANGE_TIMEOUT) else { return };
    let _context = host.runtime.enter();
    let outcome = match client::control(first).ok() {
        Some(Control::Open(request)) => match open(host, request, caller) {
            Ok(assignment) => return host.workers.assign(assignment, connection),
            Err(refusal) => Err(refusal),
        },
        request => answer(host, request, &mut connection, caller.grant.as_deref()),
    };
    if connection.queue(&outcome.unwrap_or_else(Control::Refused).into()).is_ok() {
        // Until the client has the reply and has hung up.
        let _ = connection.exchange(Instant::now() + EXCHANGE_TIMEOUT);
    }
}

/// `request` is `None` for a message that is none.
fn answer(
    host: &Arc<Host>,
    request: Option<Control>,
    connection: &mut Connection,
    grant: Option<&Grant>,
) -> Result<Control, Refusal> {
    let mut take_file = || connection.take_files().map(|[file]| File::from(file));
    Ok(match request {
        Some(Control::GetBootFiles(request)) => {
            let (_, release) = host.admit(&request, grant)?;
            if let Some(file) = boot_files::find(&release) {
                connection.attach([file.into()]);
            }
            Control::Done
        }
        Some(Control::KeepBootFiles(request)) => {
            let (_, release) = host.admit(&request, grant)?;
            boot_files::keep(&host.state.cache, &release, take_file())?;
            Control::Done
        }
        Some(Control::KeepOverlay { release, path }) => {
            let missing = || Refusal::failed("the overlay's descriptor is missing");
            let file = take_file().ok_or_else(missing)?;
            let admitted = host.admit(&release, grant)?;
            host.retention.keep_overlay(&release, admitted, &path, file, grant)?;
            Control::Done
        }
        Some(Control::MakeRoom { bytes }) => {
            let bytes = take_file().map_or(0, |overlay| host.state.make_room_for(overlay, bytes));
            Control::Freed { bytes }
        }
        Some(Control::Inspect(request)) => {
            let (_, release) =
                host.admit(&request, grant).map_err(|why| why.about(&request.image))?;
            Control::Release(Box::new(ReleaseInfo::new(&release.signed, &release.manifest)))
        }
        Some(Control::GetManifest(request)) => {
            let (_, release) = host.admit(&request, grant)?;
            Control::Manifest { text: release.signed.as_str().to_owned() }
        }
        Some(Control::Stage(request)) => {
            let job = stage(host, &request, grant).map_err(|why| why.about(&request.image))?;
            Control::Staging { jobs: vec![job] }
        }
        Some(Control::GetStaging) => Control::Staging { jobs: staging_status(host, grant) },
        _ if grant.is_some() => {
            return Err(Refusal::trust("this socket only opens the images that it was granted"));
        }
        // Not for a granted socket, whose client might not keep to the quota.
        Some(Control::GetScratchFile) => {
            connection.attach([host.state.scratch_file()?.into()]);
            Control::Done
        }
        Some(Control::GetStatus) => Control::Status(status::gather(host)),
        Some(Control::Reload) => Control::Reloaded(reload::reload(host)?),
        Some(Control::Remove(removal)) => {
            let (_, domains) = host.admitter.tenants().find(removal.domain.as_deref())?;
            let (in_use, _) = host.workers.pool.status();
            let removed = images::remove(&host.state, &domains, &removal, &in_use)?;
            host.workers.page_pool.drop_idle(0);
            Control::Removed(removed)
        }
        Some(Control::Grant(grant)) => {
            host.admitter.tenants().find(grant.domain.as_deref())?;
            host.grants.add(grant.clone(), handler(host))?;
            Control::Grant(grant)
        }
        _ => return Err(Refusal::failed("a connection cannot start with that message")),
    })
}

fn open(host: &Host, request: OpenRequest, caller: Caller) -> Result<Assignment, Refusal> {
    let image = &request.image;
    let pid = caller.pid;
    let started = Instant::now();
    let outcome = assignment::assign(host, &request, caller).map_err(|why| why.about(image));
    let mut totals = lock(&host.totals);
    match &outcome {
        Ok(assignment) if request.purpose == Purpose::Start => {
            totals.admissions += 1;
            let Opened { version, domain, .. } = &assignment.client.opened;
            let took_us = started.elapsed().as_micros() as u64;
            if !host.admitter.is_private {
                tracing::info!(%image, version, domain, pid, took_us, "admitted");
            }
        }
        Ok(_) => {}
        Err(refusal) => {
            totals.refusals += 1;
            if !host.admitter.is_private && lock(&host.refusal_lines).admit(started) {
                tracing::warn!(%image, pid, "refused: {refusal}");
            }
        }
    }
    outcome
}

fn stage(
    host: &Host,
    request: &OpenRequest,
    grant: Option<&Grant>,
) -> Result<StagingStatus, Refusal> {
    let request = host.admitter.restrict(request, grant)?;
    let request = OpenRequest { purpose: Purpose::Stage, is_drive: false, stream: None, ..request };
    let (channel, release) = match &request.image.selector {
        Selector::Version(_) => (None, host.admitter.admit(&request)?.1),
        Selector::Channel(channel) => {
            let lookup = host.admitter.lookup(&request)?;
            let (found, release) = host.runtime.block_on(lookup.newest(channel, &request))?;
            (Some(found), release)
        }
    };
    if request.disk.is_some() {
        // A file that is refused is refused now, and one that is taken is on record as the host's.
        assignment::open_disk(host, &request, &release)?;
    }
    host.staging.start(&request, &release, channel, Duration::ZERO)
}

fn staging_status(host: &Host, grant: Option<&Grant>) -> Vec<StagingStatus> {
    let tenants = host.admitter.tenants();
    let mut jobs = host.staging.status();
    jobs.retain(|StagingStatus { release, .. }| {
        grant.is_none_or(|grant| {
            grant.images.contains(&release.name) && tenants.is_granted(grant, &release.domain)
        })
    });
    jobs
}
