//! Gathers the host's status, and checks what it holds and runs against today's keys and floors.

use rekindle_disk::protocol::{
    DiskStatus, FloorsStatus, HostStatus, ImageStatus, ReleaseName, Totals,
};
use rekindle_format::{Manifest, layout};
use rekindle_trust::{Domain, Table, Verified};

use super::host::Host;
use crate::admission::Admitter;
use crate::state::images;
use crate::{lock, now};

pub(crate) fn gather(host: &Host) -> HostStatus {
    let tenants = host.admitter.tenants();
    let (floors, problem) = host.state.floors.inspect();
    let (mut disks, traffic) = host.workers.pool.status();
    let manifests = host.workers.pool.manifests();
    for disk in &mut disks {
        let signed = manifests.get(&disk.id);
        let revocation = |signed| {
            host.admitter.lookup_as_new(&disk.release)?.revocation(
                signed,
                disk.release.version,
                &floors,
            )
        };
        disk.revoked = signed.and_then(revocation).map(|refusal| refusal.message);
    }
    let warn_until = now().saturating_add(host.config.expiry_warning().as_secs());
    host.state.sweeper.sweep();
    let mut images = Vec::new();
    for domain in tenants.domains() {
        for mut image in images::list(&host.state, domain) {
            annotate(&host.admitter, &mut image, domain, &floors);
            let is_running = |disk: &DiskStatus| Some(disk.id) == image.id;
            let is_needed = !image.channels.is_empty() || disks.iter().any(is_running);
            image.expiring = is_needed && image.expires.is_some_and(|at| at <= warn_until);
            images.push(image);
        }
    }
    HostStatus {
        images,
        disks,
        staging: host.staging.status(),
        grants: host.grants.status(),
        cache: host.state.cache_status(),
        pool: host.workers.page_pool.status(),
        origins: tenants.origin_status(),
        keys: tenants.key_status(warn_until),
        floors: FloorsStatus {
            tpm: host.state.floors.has_tpm(),
            resets: floors.epoch,
            problem: problem.map(|problem| problem.to_string()),
        },
        totals: Totals { traffic, ..*lock(&host.totals) },
    }
}

fn annotate(
    admitter: &Admitter,
    image: &mut ImageStatus,
    domain: &Domain,
    floors: &Table,
) -> Option<()> {
    let state = admitter.state.domain(domain);
    let ReleaseName { name, version, .. } = &image.release;
    let stored = state.signed(&layout::release(name, *version)).read()?;
    let Verified::<Manifest> { signed, document, .. } = Verified::by_anyone(&stored, domain)?;
    let lookup = admitter.lookup_as_new(&image.release)?;
    image.id = Some(signed.id());
    image.expires = document.expires;
    image.revoked = lookup.revocation(&signed, *version, floors).map(|refusal| refusal.message);
    image.channels = Vec::from_iter(state.channels(name));
    image.channels.retain(|channel| lookup.followed(channel, floors) == image.id);
    Some(())
}
