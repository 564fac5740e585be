//! Changes the disk or the rate limit of a running VM's drive.

use std::sync::Arc;

use rekindle_devices::limiter::Limits;

use super::{Job, Running, Step};
use crate::config::{Backing, Drive, DrivePatch};
use crate::devices;
use crate::error::{Context, Error, ensure};

impl Running {
    pub fn patch_drive(&self, patch: DrivePatch) -> Result<Step, Error> {
        let drive = self.monitor.config().drive(&patch.drive_id)?.clone();
        let id = &drive.id;
        let changes_nothing = !patch.names_a_disk() && patch.rate_limiter.is_none();
        let is_measured = drive.is_root && self.machine.attestation().is_some();
        ensure!(
            !(is_measured && patch.names_a_disk()),
            "the root drive {id} is measured, so it stays"
        );
        if let Backing::Remote(device) = drive.backing {
            ensure!(
                changes_nothing,
                "drive {id} is served over vhost-user, so only its server can change it"
            );
            return Ok(Step::wait_for(move || {
                device.refresh().context(format!("cannot refresh drive {}", drive.id))?;
                Ok(None)
            }));
        }
        ensure!(!changes_nothing, "give `path_on_host`, `image` or `rate_limiter`");
        if !patch.names_a_disk() {
            return self.limit_drive(drive, patch.rate_limiter);
        }
        let daemon_socket = self.daemon_socket.clone();
        let counters = self.devices.drives[id].counters();
        Ok(Step::Blocking(Box::new(move || {
            let mut drive = patch.move_drive(drive)?;
            let (disk, handle) = devices::open_disk(&drive, &daemon_socket)?;
            let swap: Job = Box::new(move |main| {
                let running = main.running()?;
                let id = drive.id.clone();
                let device = running.devices.drives.get(&id);
                device
                    .filter(|device| Arc::ptr_eq(&device.counters(), &counters))
                    .context(format!("drive {id} has been removed meanwhile"))?
                    .replace_disk(disk)
                    .context(format!("cannot change drive {id}"))?;
                let mut state = running.monitor.state();
                state.drives.remove(&id);
                state.drives.extend(handle.map(|handle| (id.clone(), handle)));
                // Another request may have changed them meanwhile.
                drive.body.rate_limiter = state.config.drive(&id)?.body.rate_limiter;
                drop(state);
                running.limit_drive(drive, patch.rate_limiter)
            });
            Ok(swap)
        })))
    }

    fn limit_drive(&self, mut drive: Drive, change: Option<Limits>) -> Result<Step, Error> {
        let limited = self.devices.drives[&drive.id].set_limits(change.unwrap_or_default());
        limited.context(format!("cannot change drive {}", drive.id))?;
        drive.body.rate_limiter = Limits::merge(drive.body.rate_limiter, change);
        self.monitor.reconfigure(|config| config.set_drive(drive)).map(|()| Step::Done(None))
    }
}
