//! Takes a new connection from its first message to its answer, or to the worker of its disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::Throttle;
use rekindle_format::Selector;
use rekindle_proto::{
    Connection, Control, Grant, OpenRequest, Opened, OverlayLimits, Purpose, Refusal,
    StagingStatus, Totals, client,
};
use tokio::runtime::Handle;

use crate::admission::{Lookup, Release};
use crate::disk_file::{self, DiskFile};
use crate::grants::Grants;
use crate::listener::Caller;
use crate::reload::Settings;
use crate::staging::Staging;
use crate::state::State;
use crate::tenants::Tenants;
use crate::watchlist::Watchlist;
use crate::worker::{Assignment, Client, Workers};
use crate::{boot_files, floors, images, lock};

/// How long a client gets to say what it wants, and to take the answer.
const CONVERSATION_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_SIZE: usize = 64 << 10;
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);
const DEFAULT_REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Host {
    pub(crate) state: Arc<State>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) grants: Grants,
    pub(crate) runtime: Handle,
    pub(crate) settings: Mutex<Settings>,
    /// Replaced at each reload.
    pub(crate) tenants: Mutex<Arc<Tenants>>,
    pub(crate) watchlist: Watchlist,
    pub(crate) staging: Staging,
    pub(crate) expiry_warning: Duration,
    pub(crate) totals: Mutex<Totals>,
    /// It serves one command: asks the origins at every start, and leaves the talking to it.
    pub(crate) is_private: bool,
    overlay_limits: OverlayLimits,
    refusal_lines: Mutex<Throttle>,
}

impl Host {
    pub(crate) fn new(
        settings: Settings,
        socket: PathBuf,
        runtime: Handle,
        is_private: bool,
    ) -> Result<Self, Refusal> {
        let config = &settings.at_start;
        let tenants = Tenants::new(config, &Tenants::default())?;
        let state = Arc::new(State::open(config)?);
        state.floors.confirm().map_err(floors::refusal)?;
        let refresh = config.refresh.map_or(DEFAULT_REFRESH, |every| every.0);
        Ok(Self {
            workers: Workers::new(runtime.clone(), config.heal_bandwidth.map(|rate| rate.0)),
            grants: Grants::default(),
            tenants: Mutex::new(Arc::new(tenants)),
            watchlist: Watchlist::new(refresh, config.stage_updates.unwrap_or(true)),
            staging: Staging::new(socket),
            expiry_warning: config.expiry_warning(),
            overlay_limits: OverlayLimits {
                quota: config.overlay_quota.map(|quota| quota.0),
                keep_free: config.keep_free.map(|kept| kept.0),
            },
            totals: Mutex::default(),
            refusal_lines: Mutex::default(),
            settings: Mutex::new(settings),
            state,
            runtime,
            is_private,
        })
    }

    pub(crate) fn tenants(&self) -> Arc<Tenants> {
        lock(&self.tenants).clone()
    }

    /// Blocks for as long as the admission or the request takes.
    pub(crate) fn serve(self: &Arc<Self>, mut connection: Connection, caller: Caller) {
        connection.limit_messages(MAX_REQUEST_SIZE);
        let Ok(first) = connection.exchange(Instant::now() + CONVERSATION_TIME) else { return };
        let _context = self.runtime.enter();
        let outcome = match (client::control(first), caller.grant.is_some()) {
            (Ok(Control::Open(request)), _) => match self.open(request, caller) {
                Ok(assignment) => return self.workers.assign(assignment, connection),
                Err(refusal) => Err(refusal),
            },
            (Ok(Control::GetBootFiles(request)), _) => {
                self.admit(&request, caller.grant.as_deref()).map(|(_, release)| {
                    boot_files::find(&release)
                        .into_iter()
                        .for_each(|file| connection.attach([file.into()]));
                    Control::Done
                })
            }
            (Ok(Control::KeepBootFiles(request)), _) => {
                let offered = connection.take_files().map(|[file]| file.into());
                self.admit(&request, caller.grant.as_deref())
                    .and_then(|(_, release)| boot_files::keep(&release, offered))
                    .map(|()| Control::Done)
            }
            (Ok(Control::GetManifest(request)), _) => self
                .admit(&request, caller.grant.as_deref())
                .map(|(_, release)| Control::Manifest { text: release.signed.as_str().to_owned() }),
            (Ok(Control::Stage(request)), _) => (self.stage(&request, caller.grant.as_deref()))
                .map(|job| Control::Staging { jobs: vec![job] })
                .map_err(|refusal| refusal.about(&request.image)),
            (Ok(Control::GetStaging), _) => {
                Ok(Control::Staging { jobs: self.staging_status(caller.grant.as_deref()) })
            }
            (_, true) => {
                Err(Refusal::trust("this socket only opens the images that it was granted"))
            }
            (Ok(Control::GetStatus), _) => Ok(Control::Status(self.status())),
            (Ok(Control::Reload), _) => self.reload().map(Control::Reloaded),
            (Ok(Control::Remove(removal)), _) => (self.tenants().find(removal.domain.as_deref()))
                .and_then(|(_, domains)| {
                    images::remove(&self.state, &domains, &removal, &self.workers.status().0)
                })
                .map(Control::Removed),
            (Ok(Control::Grant(grant)), _) => (self.tenants().find(grant.domain.as_deref()))
                .and_then(|_| self.grants.add(self, grant.clone()))
                .map(|()| Control::Grant(grant)),
            _ => Err(Refusal::failed("a connection cannot start with that message")),
        };
        reply(connection, outcome.unwrap_or_else(Control::Refused));
    }

    fn open(self: &Arc<Self>, request: OpenRequest, caller: Caller) -> Result<Assignment, Refusal> {
        let (image, purpose, pid) = (request.image.clone(), request.purpose, caller.pid);
        let started = Instant::now();
        let outcome = self.assign(request, caller).map_err(|refusal| refusal.about(&image));
        let mut totals = lock(&self.totals);
        match &outcome {
            Ok(Assignment { client: Client { opened, .. }, .. }) if purpose == Purpose::Start => {
                totals.admissions += 1;
                let (Opened { version, domain, .. }, took_us) =
                    (opened, started.elapsed().as_micros() as u64);
                if !self.is_private {
                    tracing::info!(%image, version, domain, pid, took_us, "admitted");
                }
            }
            Ok(_) => {}
            Err(refusal) => {
                totals.refusals += 1;
                if !self.is_private && lock(&self.refusal_lines).admit(started) {
                    tracing::warn!(%image, pid, "refused: {refusal}");
                }
            }
        }
        outcome
    }

    fn assign(
        self: &Arc<Self>,
        request: OpenRequest,
        caller: Caller,
    ) -> Result<Assignment, Refusal> {
        let (lookup, release) = self.admit(&request, caller.grant.as_deref())?;
        // From here on the image's files are not evicted.
        let tree = release.state.use_content(&release.disk).map_err(Refusal::failed)?;
        let writes = request.purpose != Purpose::Check;
        let managed = release.state.disk(&release.disk);
        let path = request.disk.as_deref().unwrap_or(&managed.path);
        let unusable = |why: io::Error| unusable_disk(path, &why);
        let disk = match &request.disk {
            Some(path) => DiskFile::named(path, writes),
            None => DiskFile::managed(&managed, writes),
        };
        let disk = disk.map_err(unusable)?;
        // One claim for the client, which may outlive the daemon, and one for the daemon's writes.
        let claim = || match writes {
            true => disk_file::claim(&disk.file, &release.domain, &release.disk),
            false => disk.file.reopen(),
        };
        let (disk_file, claim) = (claim().map_err(unusable)?, claim().map_err(unusable)?);
        if writes {
            disk.make_room(release.disk.size).map_err(unusable)?;
        }
        if request.purpose == Purpose::Start {
            lookup.raise_floor(&release)?;
        }
        let client = Client {
            opened: self.describe(&release, disk.path.clone()),
            is_drive: request.is_drive,
            holds: (claim, tree.try_clone().map_err(Refusal::failed)?),
            files: [disk_file, tree],
            caller,
        };
        Ok(Assignment { release, sources: lookup.sources, disk: writes.then_some(disk), client })
    }

    fn stage(
        self: &Arc<Self>,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<StagingStatus, Refusal> {
        let request = self.confine(request, grant)?;
        let request =
            OpenRequest { purpose: Purpose::Stage, is_drive: false, stream: None, ..request };
        let lookup = self.lookup(&request)?;
        let (channel, release) = match &request.image.selector {
            Selector::Version(_) => (None, self.runtime.block_on(lookup.admit(&request))?),
            Selector::Channel(channel) => {
                let (found, release) = self.runtime.block_on(lookup.newest(channel, &request))?;
                (Some(found), release)
            }
        };
        self.staging.start(self, &request, &release, channel, Duration::ZERO)
    }

    fn staging_status(&self, grant: Option<&Grant>) -> Vec<StagingStatus> {
        let (tenants, mut all) = (self.tenants(), self.staging.status());
        all.retain(|StagingStatus { release, .. }| {
            grant.is_none_or(|grant| {
                grant.images.contains(&release.name) && tenants.is_granted(grant, &release.domain)
            })
        });
        all
    }

    fn admit(
        self: &Arc<Self>,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<(Lookup, Release), Refusal> {
        let request = self.confine(request, grant)?;
        let lookup = self.lookup(&request)?;
        let release = self.runtime.block_on(lookup.admit(&request))?;
        if let (Selector::Channel(channel), false) = (&request.image.selector, request.fresh) {
            self.watchlist.note(self, &request, channel);
        }
        Ok((lookup, release))
    }

    pub(crate) fn lookup(&self, request: &OpenRequest) -> Result<Lookup, Refusal> {
        let (tenant, domains) = match request.domain.as_deref() {
            Some(domain) if request.is_reconnection() => self.tenants().find_or_former(domain)?,
            domain => self.tenants().find(domain)?,
        };
        let (sources, name) = (tenant.sources(&request.origins)?, request.image.name.clone());
        Ok(Lookup { state: self.state.clone(), tenant, domains, sources, name })
    }

    /// The request as this daemon takes it from this socket.
    fn confine(
        &self,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<OpenRequest, Refusal> {
        let mut request = request.clone();
        request.fresh |= self.is_private;
        request.patience.0 = request.patience.0.min(LONGEST_PATIENCE);
        let Some(grant) = grant else { return Ok(request) };
        if request.disk.is_some() || !request.origins.is_empty() {
            return Err(Refusal::trust(
                "on a granted socket the daemon chooses the disk file and the origins",
            ));
        }
        let is_granted = |domain: &String| self.tenants().is_granted(grant, domain);
        if !request.domain.as_ref().is_none_or(is_granted)
            || !grant.images.contains(&request.image.name)
        {
            return Err(Refusal::trust("this socket was not granted that image"));
        }
        request.domain = request.domain.or(grant.domain.clone());
        Ok(request)
    }

    pub(crate) fn describe(&self, release: &Release, disk: PathBuf) -> Opened {
        Opened {
            name: release.manifest.name.clone(),
            version: release.manifest.version,
            domain: release.domain.name().to_owned(),
            size: release.disk.size,
            root_hash: release.disk.root_hash,
            disk,
            process: release.manifest.process.clone(),
            boot: release.manifest.boot.clone().map(Box::new),
            overlay_limits: self.overlay_limits,
            kind: release.manifest.kind(),
            streams: release.manifest.streams.keys().cloned().collect(),
            base: release.manifest.base.clone(),
        }
    }
}

/// Blocks until the client has the answer and has hung up, or has had its time.
fn reply(mut connection: Connection, answer: Control) {
    if connection.queue(&answer.into()).is_ok() {
        let _ = connection.exchange(Instant::now() + CONVERSATION_TIME);
    }
}

/// Never blocks: a refusal fits the socket's buffer.
pub(crate) fn refuse(mut connection: Connection, refusal: Refusal) {
    // A client that has left needs no reason.
    let _ = connection.queue(&Control::Refused(refusal).into()).and_then(|()| connection.flush());
}

fn unusable_disk(path: &Path, why: &io::Error) -> Refusal {
    Refusal::failed(format!("cannot use {path:?} as its disk file: {why}"))
}
