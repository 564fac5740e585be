//! `/rekindle/patching` and `/rekindle/patches`.

use super::call::Call;
use crate::config::{ApplyBody, RevertBody};
use crate::main_loop::{Step, unfit};
use crate::monitor::Outcome;
use crate::patching::VerifiedPatch;

pub fn turn_on(call: &Call) -> Outcome {
    call.store(|config, patching| config.patching = Some(patching))
}

pub fn list(call: &Call) -> Outcome {
    call.after_start(|vm| {
        vm.ensure_patching()?;
        vm.after_roll_call(|vm| Ok(Step::Done(Some(vm.list_patches()))))
    })
}

pub fn apply(call: &Call) -> Outcome {
    let body: ApplyBody = call.body()?;
    call.monitor.phase().ensure_started()?;
    call.defer(move |main| {
        if let Err(why) = main.running()?.ensure_patching() {
            return unfit(&body.name, body.skip_unfit, why).map(Step::Done);
        }
        let spec = main.monitor().config().patch_spec(&body.patch());
        let daemon = main.options.daemon_socket.clone();
        let is_measured = main.monitor().config().attestation.is_some();
        Ok(Step::Blocking(Box::new(move || {
            let fetched = VerifiedPatch::fetch(&spec, &daemon, is_measured)?;
            Ok(Box::new(move |main| main.running()?.apply_patch(fetched, body)))
        })))
    })
}

pub fn revert(call: &Call) -> Outcome {
    let body: RevertBody = call.body()?;
    call.after_start(move |vm| vm.revert_patch(&body))
}
