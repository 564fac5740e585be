//! Completes the releases that kept overlays need, in the state folder, so that those outlast the
//! origin's copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::os::HostFile;
use rekindle_disk::overlay::Overlay;
use rekindle_disk::protocol::{
    DiskStatus, Grant, OpenRequest, Purpose, Refusal, StagingState, StagingStatus,
};
use rekindle_format::{Digest, ImageRef, Selector};
use rekindle_trust::Domain;

use super::Staging;
use crate::admission::{Admitter, Lookup, Release};
use crate::lock;
use crate::state::kept_overlays::{self, KeptOverlay, Location};
use crate::state::{content_id, journal};

/// After an attempt has begun, or has failed.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Retention {
    admitter: Arc<Admitter>,
    staging: Arc<Staging>,
    /// The contents that are not known to be whole, by their domain's name.
    incomplete: Mutex<BTreeMap<(String, Digest), Incomplete>>,
}

#[derive(Clone)]
struct Incomplete {
    domain: Domain,
    /// As the drive named them.
    origins: Option<Vec<String>>,
    /// A drive's own healer is at work on it, at the pace that suits its guest.
    has_healer: bool,
    check_at: Instant,
}

impl Retention {
    pub(crate) fn new(admitter: Arc<Admitter>, staging: Arc<Staging>) -> Self {
        Self { admitter, staging, incomplete: Mutex::default() }
    }

    /// Retains the release that was admitted for `request`, while the overlay in `file` exists.
    pub(crate) fn keep_overlay(
        &self,
        request: &OpenRequest,
        (lookup, release): (Lookup, Release),
        path: &Path,
        file: File,
        grant: Option<&Grant>,
    ) -> Result<(), Refusal> {
        let content = content_id(&release.disk);
        let root_hash = release.disk.root_hash;
        let place = Location::find(&file, path, grant.map(|grant| &*grant.socket));
        let is_file = file.metadata().is_ok_and(|found| found.is_file());
        let binding = is_file.then(|| Overlay::binding_of(&HostFile::new(file)).ok()).flatten();
        if binding.is_none_or(|binding| binding.root_hash != root_hash) {
            return Err(Refusal::failed("it is no overlay on that release"));
        }
        let recorded = place.and_then(|place| {
            let overlay = KeptOverlay {
                place,
                root_hash,
                name: lookup.name.clone(),
                version: release.manifest.version,
                origins: lookup.own_origins(request),
            };
            kept_overlays::record(&release.state, content, &overlay)
        });
        // A guest runs even where the state folder takes nothing.
        if let Err(why) = recorded {
            tracing::warn!("the release of the overlay {path:?} will not be retained: {why}");
        }
        let incomplete = Incomplete {
            domain: release.domain,
            origins: Some(request.origins.clone()),
            has_healer: !request.is_lazy,
            check_at: Instant::now(),
        };
        lock(&self.incomplete).insert((incomplete.domain.name().to_owned(), content), incomplete);
        Ok(())
    }

    /// Takes up the records of earlier daemons, and of commands.
    pub(crate) fn scan_records(&self) {
        self.admitter.state.sweeper.sweep();
        for domain in self.admitter.tenants().domains() {
            for content in kept_overlays::contents(&self.admitter.state.domain(domain)) {
                let incomplete = Incomplete {
                    domain: domain.clone(),
                    origins: None,
                    has_healer: true,
                    check_at: Instant::now(),
                };
                lock(&self.incomplete)
                    .entry((domain.name().to_owned(), content))
                    .or_insert(incomplete);
            }
        }
    }

    /// Has those that are due staged, and forgets those that are whole or no longer needed.
    pub(crate) fn complete_due(&self, disks: &[DiskStatus]) {
        let now = Instant::now();
        let due = Vec::from_iter(lock(&self.incomplete).extract_if(.., |_, it| it.check_at <= now));
        let mut is_swept = false;
        for (key, mut incomplete) in due {
            let state = self.admitter.state.domain(&incomplete.domain);
            let Some(overlay) = kept_overlays::on(&state, key.1).next() else { continue };
            let has_drive = disks.iter().filter(|disk| !disk.drives.is_empty()).any(|disk| {
                let release = &disk.release;
                (&release.domain, &release.name, release.version)
                    == (&key.0, &overlay.name, overlay.version)
            });
            if !(has_drive && incomplete.has_healer) {
                // Many are deleted as soon as their VM has ended.
                if !std::mem::replace(&mut is_swept, true) {
                    self.admitter.state.sweeper.sweep();
                }
                if kept_overlays::on(&state, key.1).next().is_none() {
                    continue;
                }
                let origins = incomplete.origins.as_ref().unwrap_or(&overlay.origins);
                if let Ok(None) = self.complete(&incomplete.domain, &overlay, origins, RETRY_AFTER)
                {
                    continue;
                }
                incomplete.check_at = now + RETRY_AFTER;
            }
            lock(&self.incomplete).entry(key).or_insert(incomplete);
        }
    }

    /// Before a named disk that holds `content` is updated in place. It may be the only copy.
    pub(crate) fn preserve(
        &self,
        domain: &Domain,
        content: Digest,
        request: &OpenRequest,
    ) -> Result<(), Refusal> {
        self.admitter.state.sweeper.sweep();
        let state = self.admitter.state.domain(domain);
        let Some(overlay) = kept_overlays::on(&state, content).next() else { return Ok(()) };
        let deadline = Instant::now() + request.timeout.0;
        let mut cooldown = Duration::ZERO;
        let why = loop {
            match self.complete(domain, &overlay, &request.origins, cooldown) {
                Ok(None | Some(StagingStatus { state: StagingState::Staged, .. })) => return Ok(()),
                Ok(Some(StagingStatus { error: Some(why), .. })) => break why,
                Err(refusal) => break refusal.message,
                Ok(_) if Instant::now() >= deadline => break "that is still under way".to_owned(),
                Ok(_) => std::thread::sleep(POLL),
            }
            cooldown = RETRY_AFTER;
        };
        let KeptOverlay { place: Location { path, .. }, name, version, .. } = overlay;
        Err(Refusal::failed(format!(
            "it holds {name}:{version}, which the overlay {path:?} needs and the state folder has no \
             copy of yet ({why}); repeat the command, or add --overwrite"
        )))
    }

    /// `None` if it is whole.
    fn complete(
        &self,
        domain: &Domain,
        overlay: &KeptOverlay,
        origins: &[String],
        cooldown: Duration,
    ) -> Result<Option<StagingStatus>, Refusal> {
        let image =
            ImageRef { name: overlay.name.clone(), selector: Selector::Version(overlay.version) };
        let request = OpenRequest {
            domain: Some(domain.name().to_owned()),
            origins: origins.to_vec(),
            root_hash: Some(overlay.root_hash),
            ..OpenRequest::new(image, Purpose::Continue)
        };
        let (_, release) = self.admitter.admit(&request)?;
        if journal::is_whole(&release.state, &release.disk) {
            return Ok(None);
        }
        self.staging.start(&request, &release, None, cooldown).map(Some)
    }
}
