//! Tells a VM's attester what has been loaded, and asks it how things stand.

use std::collections::BTreeMap;
use std::sync::Arc;

use rekindle_devices::tpm::attester::BootReport;
use rekindle_disk::drive::{BootImage, DriveHandle};
use serde_json::json;

use super::{MainLoop, Running, Step};
use crate::attestation::{Attestation, NotifyMain};
use crate::config::{Backing, Config, OnViolation};
use crate::error::{Context, Error};
use crate::first_stage::Outcome;

impl MainLoop {
    /// An attester serves one start, so this comes after all that is likely to fail.
    pub(super) fn measure_boot(
        &self,
        config: &Config,
        release: Option<&BootImage>,
        Outcome { loaded, digests, .. }: &Outcome,
        drives: &BTreeMap<String, DriveHandle>,
    ) -> Result<Option<Arc<Attestation>>, Error> {
        let Some(settings) = &config.attestation else { return Ok(None) };
        let root = config.root();
        let report = BootReport {
            manifest: release.map(BootImage::manifest).transpose()?,
            root: root.and_then(|root| drives.get(&root.id)).map(|drive| drive.status().root_hash),
            keeps_overlay: root.is_some_and(
                |root| matches!(&root.backing, Backing::Verified(image) if image.overlay.is_some()),
            ),
            kernel: digests.kernel.context("the kernel was not hashed")?,
            relocations: digests.relocations,
            initrd: digests.initrd,
            cmdline: loaded.command_line.clone(),
        };
        let files = release.map(BootImage::file_list).transpose()?;
        let attestation = Attestation::connect(settings, self.on_violation(settings.on_violation))?;
        attestation.measure_boot(report, &files.unwrap_or_default())?;
        Ok(Some(attestation.into()))
    }

    fn on_violation(&self, action: OnViolation) -> NotifyMain {
        let main_loop = self.handle();
        Box::new(move |refusal| {
            let job = move |main: &mut Self| main.handle_violation(action, refusal);
            main_loop.submit(Box::new(job), None).is_ok()
        })
    }

    fn handle_violation(&mut self, action: OnViolation, refusal: Error) -> Result<Step, Error> {
        self.monitor.metrics.write();
        match action {
            OnViolation::Report => {}
            OnViolation::Stop => return Err(refusal),
            // The operator may resume it, and it still does not conform.
            OnViolation::Pause => {
                let running = self.running()?;
                running.set_paused(true)?;
                running.machine.barrier.set_held(false);
            }
        }
        Ok(Step::Done(None))
    }
}

impl Running {
    pub fn attestation_status(&self) -> Result<Step, Error> {
        let none = "the microVM was started without /rekindle/attestation";
        let attestation = self.machine.attestation().context(none)?.clone();
        Ok(Step::wait_for(move || Ok(Some(json!(attestation.status())))))
    }
}
