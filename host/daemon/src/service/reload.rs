//! Takes up a changed configuration: all of its keys, deny-lists and origins, or nothing.

use rekindle_disk::protocol::{DiskStatus, Refusal, Reloaded};
use tokio::task::JoinSet;

use super::host::Host;
use super::status;
use crate::lock;

/// Blocks briefly.
pub(crate) fn reload(host: &Host) -> Result<Reloaded, Refusal> {
    let outcome = replace_tenants(host);
    let mut totals = lock(&host.totals);
    totals.reloads += 1;
    totals.last_reload_failed = outcome.is_err();
    drop(totals);
    let needs_restart = outcome
        .map_err(|refusal| refusal.about("nothing was reloaded"))
        .inspect_err(|refusal| tracing::error!("{refusal}"))?;
    tracing::info!("reloaded");
    for setting in &needs_restart {
        tracing::warn!("`{setting}` has changed, and takes effect only at a restart");
    }

    // A release may have gained a signature by the key that has taken the place of its own.
    host.runtime.block_on(async {
        let mut renewals = JoinSet::new();
        for disk in revoked_disks(host) {
            let Some(lookup) = host.admitter.lookup_as_new(&disk.release) else { continue };
            renewals.spawn(async move {
                lookup.renew(&lookup.domains, disk.release.version, disk.id).await;
            });
        }
        while renewals.join_next().await.is_some() {}
    });
    let revoked = revoked_disks(host);
    for DiskStatus { release, drives, revoked, .. } in &revoked {
        let image = format!("{}:{}", release.name, release.version);
        let domain = &release.domain;
        tracing::warn!(image, domain, pids = ?drives, why = revoked, "revoked, and still running");
    }
    Ok(Reloaded { needs_restart, revoked })
}

/// Returns the settings that have changed in vain.
fn replace_tenants(host: &Host) -> Result<Vec<String>, Refusal> {
    // Held throughout, so that an earlier reading cannot overtake a later one.
    let read_config = lock(&host.read_config);
    let config = read_config()?;
    host.admitter.replace_tenants(&config)?;
    Ok(host.config.needs_restart_for(&config))
}

fn revoked_disks(host: &Host) -> Vec<DiskStatus> {
    status::gather(host).disks.into_iter().filter(DiskStatus::runs_revoked).collect()
}
