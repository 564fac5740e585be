//! Takes a new connection from its first message to its answer, or to the worker of its disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::Throttle;
use rekindle_disk::congestion::Budget;
use rekindle_disk::protocol::{
    Connection, Control, Grant, OpenRequest, Opened, OverlayLimits, Purpose, Refusal,
    StagingStatus, Totals, client,
};
use rekindle_disk::worker::Client;
use rekindle_format::Selector;
use tokio::runtime::Handle;

use crate::admission::{Lookup, Release};
use crate::grants::Grants;
use crate::listener::Caller;
use crate::reload::Settings;
use crate::retention::Retention;
use crate::staging::Staging;
use crate::state::State;
use crate::tenants::Tenants;
use crate::watchlist::Watchlist;
use crate::worker::{Assignment, Workers};
use crate::{boot_files, floors, images, lock};

/// How long a client gets to say what it wants, and to take the answer.
const CONVERSATION_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_SIZE: usize = 64 << 10;
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const DEFAULT_REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Host {
    pub(crate) state: Arc<State>,
    pub(crate) workers: Workers,
    pub(crate) grants: Grants,
    pub(crate) runtime: Handle,
    pub(crate) settings: Mutex<Settings>,
    /// Replaced at each reload.
    pub(crate) tenants: Mutex<Arc<Tenants>>,
    pub(crate) watchlist: Watchlist,
    pub(crate) staging: Staging,
    pub(crate) retention: Retention,
    /// Its own, for what it does as a client of itself.
    pub(crate) socket: PathBuf,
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
        let budget = Budget::new(config.heal_bandwidth.map(|rate| rate.0));
        Ok(Self {
            workers: Workers::new(runtime.clone(), budget, state.clone()),
            grants: Grants::default(),
            tenants: Mutex::new(Arc::new(tenants)),
            watchlist: Watchlist::new(refresh, config.stage_updates.unwrap_or(true)),
            staging: Staging::default(),
            retention: Retention::default(),
            socket,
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
                    .and_then(|(_, release)| boot_files::keep(&self.state.cache, &release, offered))
                    .map(|()| Control::Done)
            }
            (Ok(Control::KeepOverlay { release, path }), _) => {
                let file = connection.take_files().map(|[file]| file.into());
                self.keep_overlay(&release, &path, file, caller.grant.as_deref())
                    .map(|()| Control::Done)
            }
            (Ok(Control::MakeRoom { bytes }), _) => {
                let overlay = connection.take_files().map(|[file]| File::from(file));
                let bytes = overlay.map_or(0, |overlay| self.state.make_room_for(overlay, bytes));
                Ok(Control::Freed { bytes })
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
            // Not for a granted socket, whose client might not keep to the quota.
            (Ok(Control::GetScratchFile), _) => self.state.scratch_file().map(|file| {
                connection.attach([file.into()]);
                Control::Done
            }),
            (Ok(Control::GetStatus), _) => Ok(Control::Status(self.status())),
            (Ok(Control::Reload), _) => self.reload().map(Control::Reloaded),
            (Ok(Control::Remove(removal)), _) => (self.tenants().find(removal.domain.as_deref()))
                .and_then(|(_, domains)| {
                    images::remove(&self.state, &domains, &removal, &self.workers.pool.status().0)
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
        if request.disk.is_some() {
            // A file that is refused is refused now, and one that is taken is on record as the host's.
            self.open_disk(&request, &release)?;
        }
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

    pub(crate) fn admit(
        self: &Arc<Self>,
        request: &OpenRequest,
        grant: Option<&Grant>,
    ) -> Result<(Lookup, Release), Refusal> {
        let request = self.confine(request, grant)?;
        let lookup = self.lookup(&request)?;
        let release = self.runtime.block_on(lookup.admit(&request))?;
        if let Selector::Channel(channel) = &request.image.selector
            && !self.is_private
            && request.purpose.writes_disk()
        {
            release.state.note_origins(&lookup.name, channel, &lookup.own_origins(&request));
            self.watchlist.note(self, &request, channel);
        }
        Ok((lookup, release))
    }

    pub(crate) fn lookup(&self, request: &OpenRequest) -> Result<Lookup, Refusal> {
        let (tenant, domains) = match request.domain.as_deref() {
            Some(domain) if request.is_reconnection() => self.tenants().find_or_former(domain)?,
            domain => self.tenants().find(domain)?,
        };
        let sources = tenant.sources(&request.origins)?;
        let name = request.image.name.clone();
        sources.iter().for_each(|source| source.origin.spool_in(self.state.spools.clone()));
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
        request.timeout.0 = request.timeout.0.min(MAX_TIMEOUT);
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
