//! Gathers the host's status, and judges what it holds and runs by today's keys and floors.

use rekindle_disk::protocol::{
    DiskStatus, FloorsStatus, HostStatus, ImageStatus, KeyStatus, ReleaseName, Totals,
};
use rekindle_format::{Manifest, Signed, layout};
use rekindle_trust::{Domain, Table, Verified};

use crate::admission::Lookup;
use crate::host::Host;
use crate::tenants::Tenants;
use crate::{images, lock, now};

impl Host {
    pub(crate) fn status(&self) -> HostStatus {
        let tenants = self.tenants();
        let (floors, problem) = self.state.floors.inspect();
        let (mut disks, traffic) = self.workers.pool.status();
        let manifests = self.workers.pool.manifests();
        for disk in &mut disks {
            let signed = manifests.get(&disk.id);
            disk.revoked = signed.and_then(|signed| self.objection(&disk.release, signed, &floors));
        }
        let warn_until = now().saturating_add(self.expiry_warning.as_secs());
        self.state.sweeper.sweep();
        let mut images = Vec::new();
        for domain in tenants.domains() {
            for mut image in images::list(&self.state, domain) {
                self.judge(&mut image, domain, &floors);
                let is_running = |disk: &DiskStatus| Some(disk.id) == image.id;
                let is_needed = !image.channels.is_empty() || disks.iter().any(is_running);
                image.expiring = is_needed && image.expires.is_some_and(|at| at <= warn_until);
                images.push(image);
            }
        }
        HostStatus {
            images,
            disks,
            staging: self.staging.status(),
            grants: self.grants.status(),
            cache: self.state.cache_status(),
            origins: tenants.origin_status(),
            keys: keys(&tenants, warn_until),
            floors: FloorsStatus {
                tpm: self.state.floors.has_tpm(),
                resets: floors.epoch,
                problem: problem.map(|problem| problem.to_string()),
            },
            totals: Totals { traffic, ..*lock(&self.totals) },
        }
    }

    /// Looks for a release among all the keys of its tenant, as a new start would.
    pub(crate) fn lookup_anew(&self, release: &ReleaseName) -> Option<Lookup> {
        let (tenant, _) = self.tenants().find_or_former(&release.domain).ok()?;
        Some(Lookup {
            state: self.state.clone(),
            domains: tenant.policy.domains.clone(),
            sources: tenant.sources(&[]).ok()?,
            name: release.name.clone(),
            tenant,
        })
    }

    fn objection(
        &self,
        release: &ReleaseName,
        signed: &Signed<Manifest>,
        floors: &Table,
    ) -> Option<String> {
        Some(self.lookup_anew(release)?.objection(signed, release.version, floors)?.message)
    }

    fn judge(&self, image: &mut ImageStatus, domain: &Domain, floors: &Table) -> Option<()> {
        let (state, ReleaseName { name, version, .. }) =
            (self.state.domain(domain), &image.release);
        let stored = state.signed(&layout::release(name, *version)).read()?;
        let Verified::<Manifest> { signed, document, .. } = Verified::by_anyone(&stored, domain)?;
        let lookup = self.lookup_anew(&image.release)?;
        (image.id, image.expires) = (Some(signed.id()), document.expires);
        image.revoked = self.objection(&image.release, &signed, floors);
        image.channels = Vec::from_iter(state.channels(name));
        image.channels.retain(|channel| lookup.followed(channel, floors) == image.id);
        Some(())
    }
}

pub(crate) fn keys(tenants: &Tenants, warn_until: u64) -> Vec<KeyStatus> {
    let of = |domain: &Domain| {
        Vec::from_iter(domain.keys().iter().map(|key| {
            KeyStatus {
                domain: domain.name().to_owned(),
                key: key.key.to_string(),
                images: (key.images.as_ref())
                    .map(|images| images.iter().map(|image| image.as_str().to_owned()).collect()),
                expires: key.expires,
                expiring: key.has_expired(warn_until),
            }
        }))
    };
    tenants.domains().flat_map(of).collect()
}
