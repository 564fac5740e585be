//! Takes a new connection from its first message to the worker of its disk.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_proto::{Connection, Control, Message, OpenRequest, Opened, Purpose, Refusal};
use rekindle_repo::OriginOptions;
use rekindle_trust::Domain;
use tokio::runtime::Handle;

use crate::Config;
use crate::admission::Lookup;
use crate::disk_file::{self, DiskFile};
use crate::origins::Origins;
use crate::state::State;
use crate::worker::{Assignment, Client, Workers};

/// How long a client gets to say what it wants.
const OPENING_TIME: Duration = Duration::from_secs(10);
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) struct Host {
    state: Arc<State>,
    domains: Vec<Domain>,
    default_origins: Vec<String>,
    origins: Origins,
    pub(crate) workers: Arc<Workers>,
    runtime: Handle,
    /// Asks the origins about a channel at every start, as a command does.
    always_fresh: bool,
}

impl Host {
    pub(crate) fn new(
        config: &Config,
        runtime: Handle,
        always_fresh: bool,
    ) -> Result<Self, Refusal> {
        let domains = config.domains().map_err(Refusal::failed)?;
        let origins =
            Origins::new(OriginOptions { ca_certs: config.ca_certs.clone(), credentials: None });
        origins.get(&config.origins)?;
        let state = State::open(&config.state_dir())?;
        state.floors.establish().map_err(Refusal::trust)?;
        Ok(Self {
            state: Arc::new(state),
            domains,
            default_origins: config.origins.clone(),
            origins,
            workers: Workers::new(runtime.clone()),
            runtime,
            always_fresh,
        })
    }

    /// Blocks for as long as the admission takes.
    pub(crate) fn serve(&self, mut connection: Connection) {
        let first = connection.exchange(Instant::now() + OPENING_TIME);
        let Ok(Message::Control(control)) = first else { return };
        let outcome = match *control {
            Control::Open(request) => {
                let image = request.image.clone();
                self.open(request).map_err(|refusal| refusal.about(image))
            }
            _ => Err(Refusal::failed("a connection starts by opening an image")),
        };
        match outcome {
            Ok(assignment) => self.workers.assign(assignment, connection),
            Err(refusal) => refuse(connection, refusal),
        }
    }

    fn open(&self, mut request: OpenRequest) -> Result<Assignment, Refusal> {
        request.fresh |= self.always_fresh;
        request.patience.0 = request.patience.0.min(LONGEST_PATIENCE);
        let lookup = self.lookup(&request)?;
        let release = self.runtime.block_on(lookup.admit(&request))?;

        let writes = request.purpose != Purpose::Check;
        let managed = release.state.disk(&release.disk);
        let path = request.disk.as_deref().unwrap_or(&managed.path);
        let unusable = |why| unusable_disk(path, &why);
        let disk = match &request.disk {
            Some(path) => DiskFile::named(path, writes),
            None => DiskFile::managed(&managed, writes),
        };
        let disk = disk.map_err(unusable)?;
        // One claim for the client, which may outlive the daemon, and one for the daemon's writes.
        let claim = || {
            if writes { disk_file::claim(&disk.file, &release.disk) } else { disk.file.reopen() }
        };
        let (disk_file, claim) = (claim().map_err(unusable)?, claim().map_err(unusable)?);
        if writes {
            disk.make_room(release.disk.size).map_err(unusable)?;
        }
        if request.purpose == Purpose::Start {
            lookup.pass_floor(&release, release.manifest.min_version)?;
        }
        let opened = Opened {
            name: release.manifest.name.clone(),
            version: release.manifest.version,
            domain: release.domain.name().to_owned(),
            size: release.disk.size,
            root_hash: release.disk.root_hash,
            disk: disk.path.clone(),
            process: release.manifest.process.clone(),
        };
        let client = Client { opened, disk_file, claim };
        Ok(Assignment { release, sources: lookup.sources, disk: writes.then_some(disk), client })
    }

    fn lookup(&self, request: &OpenRequest) -> Result<Lookup, Refusal> {
        let is_meant =
            |domain: &&Domain| request.domain.as_ref().is_none_or(|name| name == domain.name());
        let domains: Vec<_> = self.domains.iter().filter(is_meant).cloned().collect();
        if domains.is_empty() {
            let name = request.domain.as_deref().unwrap_or_default();
            return Err(Refusal::trust(format!("the daemon has no trust domain {name:?}")));
        }
        let addresses =
            if request.origins.is_empty() { &self.default_origins } else { &request.origins };
        let sources = self.origins.get(addresses)?;
        Ok(Lookup { state: self.state.clone(), domains, sources, name: request.image.name.clone() })
    }
}

pub(crate) fn refuse(mut connection: Connection, refusal: Refusal) {
    // A client that has left needs no reason.
    let _ = connection.queue(&Control::Refused(refusal).into()).and_then(|()| connection.flush());
}

fn unusable_disk(path: &Path, why: &io::Error) -> Refusal {
    Refusal::failed(format!("cannot use {path:?} as its disk file: {why}"))
}
