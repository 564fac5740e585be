//! `/rekindle/patching` and `/rekindle/patches`.

use super::call::Call;
use crate::config::{PatchName, RevertBody};
use crate::main_loop::Step;
use crate::monitor::Outcome;
use crate::patching::VerifiedPatch;

pub fn turn_on(call: &Call) -> Outcome {
    call.store(|config, patching| config.patching = Some(patching))
}

pub fn list(call: &Call) -> Outcome {
    call.after_start(|vm| Ok(Step::Done(Some(vm.list_patches()?))))
}

pub fn apply(call: &Call) -> Outcome {
    let name: PatchName = call.body()?;
    call.monitor.phase().ensure_started()?;
    call.defer(move |main| {
        main.running()?.ensure_patching()?;
        let spec = main.monitor().config().patch_spec(&name);
        let daemon = main.options.daemon_socket.clone();
        let is_measured = main.monitor().config().attestation.is_some();
        Ok(Step::Blocking(Box::new(move || {
            let fetched = VerifiedPatch::fetch(&spec, &daemon, is_measured)?;
            Ok(Box::new(|main| main.running()?.apply_patch(fetched)))
        })))
    })
}

pub fn revert(call: &Call) -> Outcome {
    let RevertBody { name } = call.body()?;
    call.after_start(move |vm| vm.revert_patch(&name))
}
