//! Takes a new connection from its first message to its answer, or to the worker of its disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::Throttle;
use rekindle_format::{ImageName, Selector};
use rekindle_proto::{
    Connection, Control, Grant, HostStatus, OpenRequest, Opened, OverlayLimits, Purpose, Refusal,
    Totals, client,
};
use tokio::runtime::Handle;

use crate::admission::{Lookup, Release, Watchlist};
use crate::disk_file::{self, DiskFile};
use crate::grants::Grants;
use crate::listener::Caller;
use crate::state::State;
use crate::tenants::Tenants;
use crate::warming::Warming;
use crate::worker::{Assignment, Client, Workers};
use crate::{Config, boot_files, images, lock};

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
    tenants: Tenants,
    watchlist: Arc<Watchlist>,
    warming: Arc<Warming>,
    overlay_limits: OverlayLimits,
    totals: Mutex<Totals>,
    refusal_lines: Mutex<Throttle>,
    /// It serves one command: asks the origins at every start, and leaves the talking to it.
    is_private: bool,
}

impl Host {
    pub(crate) fn new(
        config: &Config,
        socket: PathBuf,
        runtime: Handle,
        is_private: bool,
    ) -> Result<Self, Refusal> {
        let tenants = Tenants::new(config)?;
        let state = Arc::new(State::open(config)?);
        state.floors.establish().map_err(Refusal::trust)?;
        Ok(Self {
            workers: Workers::new(runtime.clone(), config.heal_bandwidth.map(|rate| rate.0)),
            grants: Grants::default(),
            tenants,
            watchlist: Watchlist::new(config.refresh.map_or(DEFAULT_REFRESH, |every| every.0)),
            warming: Warming::new(socket),
            overlay_limits: OverlayLimits {
                quota: config.overlay_quota.map(|quota| quota.0),
                keep_free: config.keep_free.map(|kept| kept.0),
            },
            totals: Mutex::default(),
            refusal_lines: Mutex::default(),
            state,
            runtime,
            is_private,
        })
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
            (_, true) => {
                Err(Refusal::trust("this socket only opens the images that it was granted"))
            }
            (Ok(Control::GetStatus), _) => Ok(Control::Status(self.status())),
            (Ok(Control::Warm(request)), _) => self.warm(request).map(Control::Opened),
            (Ok(Control::Remove(removal)), _) => (self.tenants.find(removal.domain.as_deref()))
                .and_then(|(_, domains)| {
                    images::remove(&self.state, &domains, &removal, &self.workers.status().0)
                })
                .map(Control::Removed),
            (Ok(Control::Grant(grant)), _) => (self.tenants.find(grant.domain.as_deref()))
                .and_then(|_| self.grants.add(self, grant.clone()))
                .map(|()| Control::Grant(grant)),
            _ => Err(Refusal::failed("a connection cannot start with that message")),
        };
        reply(connection, outcome.unwrap_or_else(Control::Refused));
    }

    pub(crate) fn status(&self) -> HostStatus {
        let domains = self.tenants.all().iter().flat_map(|tenant| &tenant.domains);
        let (disks, traffic) = self.workers.status();
        HostStatus {
            images: domains.flat_map(|domain| images::list(&self.state, domain)).collect(),
            disks,
            warming: self.warming.status(),
            grants: self.grants.status(),
            cache: self.state.cache.status(),
            origins: self.tenants.origin_status(),
            totals: Totals { traffic, ..*lock(&self.totals) },
        }
    }

    fn open(&self, request: OpenRequest, caller: Caller) -> Result<Assignment, Refusal> {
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

    fn assign(&self, request: OpenRequest, caller: Caller) -> Result<Assignment, Refusal> {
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

    fn warm(&self, request: OpenRequest) -> Result<Opened, Refusal> {
        let request = OpenRequest { purpose: Purpose::Stage, ..request };
        let (_, release) =
            self.admit(&request, None).map_err(|refusal| refusal.about(&request.image))?;
        let disk = request.disk.clone().unwrap_or_else(|| release.state.disk(&release.disk).path);
        let opened = self.describe(&release, disk);
        self.warming.start(request, &opened)?;
        Ok(opened)
    }

    fn admit(
        &self,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<(Lookup, Release), Refusal> {
        let mut request = request.clone();
        request.fresh |= self.is_private;
        request.patience.0 = request.patience.0.min(LONGEST_PATIENCE);
        let lookup = match grant {
            Some(grant) => self.granted_lookup(&request, grant)?,
            None => {
                self.lookup(request.domain.as_deref(), &request.origins, &request.image.name)?
            }
        };
        let release = self.runtime.block_on(lookup.admit(&request))?;
        if let (Selector::Channel(channel), false) = (&request.image.selector, request.fresh) {
            self.watchlist.note(lookup.clone(), channel.clone());
        }
        Ok((lookup, release))
    }

    fn lookup(
        &self,
        domain: Option<&str>,
        origins: &[String],
        name: &ImageName,
    ) -> Result<Lookup, Refusal> {
        let (tenant, domains) = self.tenants.find(domain)?;
        let sources = tenant.sources(origins)?;
        Ok(Lookup { state: self.state.clone(), domains, sources, name: name.clone() })
    }

    fn granted_lookup(&self, request: &OpenRequest, grant: &Grant) -> Result<Lookup, Refusal> {
        if request.disk.is_some() || !request.origins.is_empty() {
            return Err(Refusal::trust(
                "on a granted socket the daemon chooses the disk file and the origins",
            ));
        }
        let mut lookup = self.lookup(grant.domain.as_deref(), &[], &request.image.name)?;
        lookup
            .domains
            .retain(|domain| request.domain.as_ref().is_none_or(|name| name == domain.name()));
        if lookup.domains.is_empty() || !grant.images.contains(&lookup.name) {
            return Err(Refusal::trust("this socket was not granted that image"));
        }
        Ok(lookup)
    }

    fn describe(&self, release: &Release, disk: PathBuf) -> Opened {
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
