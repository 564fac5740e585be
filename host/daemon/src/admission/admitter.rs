//! Admits requests by the tenants that are in force at the moment.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rekindle_disk::protocol::{Grant, OpenRequest, Opened, OverlayLimits, Refusal, ReleaseName};
use rekindle_format::{Selector, layout};
use tokio::runtime::Handle;

use super::{Lookup, Release, Tenants};
use crate::state::{State, floors_refusal};
use crate::{Config, lock};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) struct Admitter {
    pub(crate) state: Arc<State>,
    pub(crate) runtime: Handle,
    /// The daemon serves one command: it asks the origins at every start, and logs no refusal.
    pub(crate) is_private: bool,
    tenants: Mutex<Arc<Tenants>>,
    overlay_limits: OverlayLimits,
}

impl Admitter {
    pub(crate) fn new(config: &Config, runtime: Handle, is_private: bool) -> Result<Self, Refusal> {
        let tenants = Mutex::new(Arc::new(Tenants::new(config, &Tenants::default())?));
        let state = Arc::new(State::open(config)?);
        state.floors.confirm().map_err(floors_refusal)?;
        let overlay_limits = OverlayLimits {
            quota: config.overlay_quota.map(|quota| quota.0),
            keep_free: config.keep_free.map(|kept| kept.0),
        };
        Ok(Self { state, runtime, is_private, tenants, overlay_limits })
    }

    pub(crate) fn tenants(&self) -> Arc<Tenants> {
        lock(&self.tenants).clone()
    }

    /// All of them or none. Lookups that are under way keep the old ones.
    pub(crate) fn replace_tenants(&self, config: &Config) -> Result<(), Refusal> {
        let tenants = Tenants::new(config, &self.tenants())?;
        *lock(&self.tenants) = Arc::new(tenants);
        Ok(())
    }

    /// Blocks. A client's request must have been [restricted](Self::restrict).
    pub(crate) fn admit(&self, request: &OpenRequest) -> Result<(Lookup, Release), Refusal> {
        let lookup = self.lookup(request)?;
        let release = self.runtime.block_on(find_release(&lookup, request))?;
        Ok((lookup, release))
    }

    /// Looks for a release among all the keys of its tenant, as a new start would.
    pub(crate) fn lookup_as_new(&self, release: &ReleaseName) -> Option<Lookup> {
        let (tenant, _) = self.tenants().find_or_former(&release.domain).ok()?;
        Some(Lookup {
            state: self.state.clone(),
            domains: tenant.policy.domains.clone(),
            origins: tenant.origins(&[]).ok()?,
            name: release.name.clone(),
            tenant,
        })
    }

    pub(crate) fn lookup(&self, request: &OpenRequest) -> Result<Lookup, Refusal> {
        let (tenant, domains) = match request.domain.as_deref() {
            Some(domain) if request.is_reconnection() => self.tenants().find_or_former(domain)?,
            domain => self.tenants().find(domain)?,
        };
        let origins = tenant.origins(&request.origins)?;
        let name = request.image.name.clone();
        origins.iter().for_each(|client| client.origin.spool_in(self.state.spools.clone()));
        Ok(Lookup { state: self.state.clone(), tenant, domains, origins, name })
    }

    /// The request as this daemon takes it from this socket.
    pub(crate) fn restrict(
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
            release: Some(release.id),
            domain: release.domain.name().to_owned(),
            size: release.disk.size,
            root_hash: release.disk.root_hash,
            disk,
            process: release.manifest.process.clone(),
            boot: release.manifest.boot.clone().map(Box::new),
            overlay_limits: self.overlay_limits,
            kind: release.kind(),
            disks: release
                .manifest
                .disks()
                .map(|(name, it)| (name.clone(), it.root_hash))
                .collect(),
            ancestors: release.manifest.ancestors.clone(),
            streams: release.manifest.streams.keys().cloned().collect(),
            base: release.manifest.base.clone(),
            lenders: Vec::new(),
            has_pool: false,
        }
    }
}

/// Finds the release, and refuses it if it is denied, expired or below the floor. Raises no
/// version floor.
async fn find_release(lookup: &Lookup, request: &OpenRequest) -> Result<Release, Refusal> {
    let is_new = request.purpose.is_new();
    if is_new {
        lookup.confirm_floors()?;
    }
    let release = match (lookup.running(request), &request.image.selector) {
        (Some(release), _) => release,
        (_, Selector::Channel(channel)) => lookup.follow(channel, request).await?,
        (_, &Selector::Version(version)) => {
            let release = lookup.release(&lookup.domains, version, None, request.timeout.0).await?;
            lookup.store(&release, &layout::release(&lookup.name, version));
            release
        }
    };
    if is_new {
        lookup.check_usable(&release)?;
    }
    lookup.open(release, request)
}
