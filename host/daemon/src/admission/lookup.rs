//! Finds an image's releases, in the state folder or at the origins, and checks them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_crypto::KeyError;
use rekindle_disk::protocol::{OpenRequest, Refusal};
use rekindle_disk::space::{Area, Priority};
use rekindle_format::{
    BLOCK_BYTES, Digest, Document, FormatError, ImageName, Manifest, ReleaseKind, Selector, Signed,
    Stream, layout,
};
use rekindle_trust::{Domain, PolicyError, Subject, Table, Verified};
use tokio::task::block_in_place;

use super::fetch;
use super::origins::OriginClient;
use super::tenants::Tenant;
use crate::now;
use crate::state::{DomainState, State, floors_refusal, journal};

/// How long the origins get to offer something newer than what the host has.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Release {
    pub(crate) id: Digest,
    pub(crate) signed: Signed<Manifest>,
    /// Unsealed.
    pub(crate) manifest: Manifest,
    pub(crate) disk: Stream,
    pub(crate) domain: Domain,
    pub(crate) state: DomainState,
    /// Of the other domains whose blocks it may use.
    pub(crate) public: Vec<DomainState>,
}

impl Release {
    /// As its client sees it, for whom a checkpoint's drive is a disk.
    pub(crate) fn kind(&self) -> ReleaseKind {
        match self.manifest.disks().any(|(_, disk)| *disk == self.disk) {
            true => ReleaseKind::Disk,
            false => self.manifest.kind(),
        }
    }
}

/// One image's name, and where to look for it.
#[derive(Clone)]
pub(crate) struct Lookup {
    pub(crate) state: Arc<State>,
    pub(crate) tenant: Arc<Tenant>,
    /// Those of the tenant's that the request allows.
    pub(crate) domains: Vec<Domain>,
    pub(crate) origins: Vec<OriginClient>,
    pub(crate) name: ImageName,
}

impl Lookup {
    /// Raises the floor to the `min_version` of a release that is being started. That is at most
    /// its version, so a release that is refused raises nothing.
    pub(crate) fn raise_floor(&self, release: &Release) -> Result<(), Refusal> {
        check_floor(&release.manifest, self.raise(self.image(), release.manifest.min_version)?)
    }

    /// It may have been evicted since it was found, and a drive that reconnects needs it.
    pub(crate) fn store_again(&self, release: &Release) {
        let file = release.state.signed(&layout::release(&self.name, release.manifest.version));
        if !file.path.exists() {
            let _ = file.replace(release.signed.as_bytes());
        }
    }

    /// The origins that `request` names itself, without their credentials.
    pub(crate) fn own_origins(&self, request: &OpenRequest) -> Vec<String> {
        let own = self.origins.iter().filter(|_| !request.origins.is_empty());
        own.map(|client| client.origin.to_string()).collect()
    }

    /// Why a release that the host has admitted would be refused now.
    pub(crate) fn revocation(
        &self,
        signed: &Signed<Manifest>,
        version: u64,
        floors: &Table,
    ) -> Option<Refusal> {
        // The stored copy may have gained a signature.
        let path = layout::release(&self.name, version);
        let stored = self.stored(&self.domains, &path, |found| {
            self.check_release(found, version, Some(signed.id()))
        });
        let release = stored.map_or_else(|| self.verify(signed.as_bytes(), &self.domains), Ok);
        release
            .and_then(|release| self.check_against(&release, |image| Ok(floors.get(image))))
            .err()
    }

    /// Fetches a release that the host knows again, for the signatures that it may have gained.
    pub(crate) async fn renew(
        &self,
        domains: &[Domain],
        version: u64,
        id: Digest,
    ) -> Option<Verified<Manifest>> {
        let fetch = self.fetch_release(domains, version, Some(id), Duration::ZERO);
        let release = tokio::time::timeout(SHORT_WAIT, fetch).await.ok()?.ok()?;
        self.store(&release, &layout::release(&self.name, version));
        Some(release)
    }

    /// Whether its disk files in the state folder are.
    pub(crate) fn is_whole(&self, release: &Verified<Manifest>) -> bool {
        let Ok(manifest) = self.unseal(release) else { return false };
        journal::is_release_whole(&self.state_of(&release.domain), &manifest)
    }

    /// The release of a drive that is reconnecting. A revoked key stops starts, not running guests;
    /// and such a drive checks each block against the root hash that it started with.
    pub(super) fn running(&self, request: &OpenRequest) -> Option<Verified<Manifest>> {
        let (true, Selector::Version(version), [domain]) =
            (request.is_reconnection(), &request.image.selector, &self.domains[..])
        else {
            return None;
        };
        let stored = self.state_of(domain).signed(&layout::release(&self.name, *version));
        Verified::by_anyone(&stored.read()?, domain).filter(|found: &Verified<Manifest>| {
            let Ok(manifest) = self.unseal(found) else { return false };
            let disk = manifest.streams.get(stream_for(request, &manifest));
            self.check_release(found, *version, None).is_ok()
                && disk.map(|disk| disk.root_hash) == request.root_hash
        })
    }

    pub(super) fn open(
        &self,
        release: Verified<Manifest>,
        request: &OpenRequest,
    ) -> Result<Release, Refusal> {
        let manifest = self.unseal(&release)?;
        let Verified { signed, domain, .. } = release;
        let version = manifest.version;
        let stream = stream_for(request, &manifest);
        let disk = manifest.streams.get(stream).cloned();
        let disk =
            disk.ok_or_else(|| Refusal::failed(format!("version {version} has no {stream}")))?;
        if let Some(expected) = request.root_hash.filter(|expected| *expected != disk.root_hash) {
            return Err(Refusal::failed(format!(
                "it is another release: version {version} has the root hash {} here, and {expected} \
                 is needed; if it was rebuilt, use an origin that has the first build",
                disk.root_hash
            )));
        }
        let mut state = self.state_of(&domain);
        if manifest.secrets.is_some()
            && let Err(why) = block_in_place(|| state.note_decrypted(&manifest))
            && !state.has_decrypted()
        {
            // Unmarked, the domain could one day be made public with this release in it.
            tracing::warn!("nothing of version {version} will be stored: {}", why.kind());
            state = state.read_only();
        }
        let public = self.tenant.public.iter().filter_map(|it| state.sibling(it.name())).collect();
        Ok(Release { id: signed.id(), signed, manifest, disk, domain, state, public })
    }

    /// Its whole manifest, if it is not encrypted or the tenant has a key.
    fn unseal(&self, release: &Verified<Manifest>) -> Result<Manifest, Refusal> {
        let version = release.document.version;
        self.tenant.identities.unseal(&release.document).map_err(|why| match why {
            KeyError::Format(_) => Refusal::failed(why),
            KeyError::NoKey | KeyError::WrongKey(_) => {
                Refusal::trust(format!("version {version}: {why}"))
            }
        })
    }

    pub(super) fn check_usable(&self, release: &Verified<Manifest>) -> Result<(), Refusal> {
        self.check_against(release, |image| self.floor(image))
    }

    fn check_against(
        &self,
        release: &Verified<Manifest>,
        floor: impl Fn(Subject) -> Result<u64, Refusal>,
    ) -> Result<(), Refusal> {
        // The deny-list may name a root hash.
        let release = &Verified { document: self.unseal(release)?, ..release.clone() };
        self.tenant.policy.permits(release, now()).map_err(Refusal::trust)?;
        let manifest = &release.document;
        check_floor(manifest, floor(self.image())?)?;
        for ancestor in manifest.ancestors.iter().filter(|it| !it.superseded) {
            let floor = floor(Subject::Image(&self.tenant.policy.domains, &ancestor.name))?;
            if ancestor.version < floor {
                return Err(Refusal::trust(format!(
                    "version {} was made from {ancestor}, which is below this host's floor of \
                     {floor}; make it again from a newer release",
                    manifest.version
                )));
            }
        }
        Ok(())
    }

    fn image(&self) -> Subject<'_> {
        Subject::Image(&self.tenant.policy.domains, &self.name)
    }

    pub(super) fn confirm_floors(&self) -> Result<(), Refusal> {
        block_in_place(|| self.state.confirm_floors()).map(drop).map_err(floors_refusal)
    }

    pub(super) fn floor(&self, subject: Subject) -> Result<u64, Refusal> {
        block_in_place(|| self.state.floors.get(subject)).map_err(floors_refusal)
    }

    /// Returns what the floor was before.
    pub(super) fn raise(&self, subject: Subject, value: u64) -> Result<u64, Refusal> {
        block_in_place(|| self.state.floors.raise(subject, value)).map_err(floors_refusal)
    }

    pub(super) fn state_of(&self, domain: &Domain) -> DomainState {
        block_in_place(|| self.state.domain(domain))
    }

    /// The stored release, or else the origins'. A version stands for one manifest for ever.
    pub(super) async fn release(
        &self,
        domains: &[Domain],
        version: u64,
        id: Option<Digest>,
        timeout: Duration,
    ) -> Result<Verified<Manifest>, Refusal> {
        let path = layout::release(&self.name, version);
        match self.stored(domains, &path, |found| self.check_release(found, version, None)) {
            Some(stored) if id.is_none_or(|id| id == stored.signed.id()) => {
                self.unseal(&stored).map(|_| stored)
            }
            Some(_) => Err(Refusal::trust(format!(
                "the host knows another manifest for version {version}; publish under a new version"
            ))),
            None => self.fetch_release(domains, version, id, timeout).await,
        }
    }

    async fn fetch_release(
        &self,
        domains: &[Domain],
        version: u64,
        id: Option<Digest>,
        timeout: Duration,
    ) -> Result<Verified<Manifest>, Refusal> {
        let accept = |bytes: &[u8]| {
            let found = self.verify(bytes, domains)?;
            self.check_release(&found, version, id).map(|()| found)
        };
        let path = layout::release(&self.name, version);
        let found = fetch::signed(&self.origins, &path, timeout, accept).await?;
        // Before it is stored, or a channel is followed to it.
        self.unseal(&found).map(|_| found)
    }

    pub(super) fn check_release(
        &self,
        found: &Verified<Manifest>,
        version: u64,
        id: Option<Digest>,
    ) -> Result<(), Refusal> {
        let Manifest { name, version: signed_as, .. } = &found.document;
        if (name, *signed_as) != (&self.name, version) {
            return Err(Refusal::trust(format!("the release was signed as {name}:{signed_as}")));
        }
        if id.is_some_and(|id| id != found.signed.id()) {
            return Err(Refusal::trust("the release is not the one that its channel names"));
        }
        Ok(())
    }

    /// Of the domains that have a good copy of `path`, the one that stored it last.
    pub(super) fn stored<T: Document>(
        &self,
        domains: &[Domain],
        path: &str,
        check: impl Fn(&Verified<T>) -> Result<(), Refusal>,
    ) -> Option<Verified<T>> {
        let copy = |domain| {
            let file = self.state_of(domain).signed(path);
            let found = self.verify(&file.read()?, std::slice::from_ref(domain)).ok()?;
            let stored_at = file.path.metadata().and_then(|file| file.modified()).ok();
            check(&found).ok().map(|()| (stored_at, found))
        };
        let latest = domains.iter().filter_map(copy).max_by_key(|(stored_at, _)| *stored_at);
        latest.map(|(_, found)| found)
    }

    pub(super) fn store<T: Document>(&self, found: &Verified<T>, path: &str) {
        let file = self.state_of(&found.domain).signed(path);
        if !file.path.exists() {
            // It has idle content make way, and is stored even if there is none.
            let size = (found.signed.as_bytes().len() as u64).next_multiple_of(BLOCK_BYTES);
            let cache = &self.state.cache;
            let _ = block_in_place(|| {
                cache.charge(Instant::now(), Priority::Background, Area::Cache, size)
            });
        }
        if let Err(error) = file.replace(found.signed.as_bytes()) {
            tracing::warn!("{path} could not be stored: {}", error.kind());
        }
    }

    pub(super) fn verify<T: Document>(
        &self,
        bytes: &[u8],
        domains: &[Domain],
    ) -> Result<Verified<T>, Refusal> {
        Verified::new(bytes, domains, &self.name, now()).map_err(|error| match error {
            PolicyError::Format(FormatError::Unsupported { .. }) => Refusal::failed(error),
            // Such as a portal's page, or a file that was cut short. Nobody has claimed to sign it.
            PolicyError::Format(FormatError::Malformed { .. }) => Refusal::failed(format!(
                "{error}; check that the origin serves the repository's files unchanged"
            )),
            _ => Refusal::trust(error),
        })
    }
}

/// A drive of a checkpoint is asked for by its root hash, as an overlay or a snapshot names it.
fn stream_for<'a>(request: &'a OpenRequest, manifest: &'a Manifest) -> &'a str {
    let is_wanted = |(_, disk): &(_, &Stream)| Some(disk.root_hash) == request.root_hash;
    let by_content = manifest.disks().find(is_wanted).map(|(name, _)| name.as_str());
    request.stream.as_deref().or(by_content).unwrap_or(manifest.kind().main_stream())
}

fn check_floor(&Manifest { version, .. }: &Manifest, floor: u64) -> Result<(), Refusal> {
    match version < floor {
        true => Err(Refusal::trust(format!(
            "version {version} is below this host's floor of {floor}; use a newer release"
        ))),
        false => Ok(()),
    }
}
