//! Takes up a changed configuration: all of its keys, deny-lists and origins, or nothing.

use std::sync::Arc;

use rekindle_disk::protocol::{DiskStatus, Refusal, Reloaded};
use tokio::task::JoinSet;

use crate::host::Host;
use crate::tenants::Tenants;
use crate::{Config, lock};

pub(crate) type Reread = Box<dyn Fn() -> Result<Config, Refusal> + Send>;

pub(crate) struct Settings {
    pub(crate) at_start: Config,
    pub(crate) reread: Reread,
}

impl Host {
    /// Blocks briefly.
    pub(crate) fn reload(&self) -> Result<Reloaded, Refusal> {
        let outcome = self.replace_tenants();
        let mut totals = lock(&self.totals);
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
        self.runtime.block_on(async {
            let mut renewals = JoinSet::new();
            for disk in self.revoked() {
                let Some(lookup) = self.lookup_anew(&disk.release) else { continue };
                renewals.spawn(async move {
                    lookup.renew(&lookup.domains, disk.release.version, disk.id).await;
                });
            }
            while renewals.join_next().await.is_some() {}
        });
        let revoked = self.revoked();
        for DiskStatus { release, drives, revoked, .. } in &revoked {
            let (image, domain) =
                (format!("{}:{}", release.name, release.version), &release.domain);
            tracing::warn!(image, domain, pids = ?drives, why = revoked, "revoked, and still running");
        }
        Ok(Reloaded { needs_restart, revoked })
    }

    /// Returns the settings that have changed in vain.
    fn replace_tenants(&self) -> Result<Vec<String>, Refusal> {
        // Held throughout, so that an earlier reading cannot overtake a later one.
        let settings = lock(&self.settings);
        let config = (settings.reread)()?;
        let tenants = Tenants::new(&config, &self.tenants())?;
        *lock(&self.tenants) = Arc::new(tenants);
        Ok(settings.at_start.needs_restart_for(&config))
    }

    fn revoked(&self) -> Vec<DiskStatus> {
        self.status().disks.into_iter().filter(DiskStatus::runs_revoked).collect()
    }
}
