//! Runs the state machines of `patching` on the machine, for the API and for the guest's module.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::drive::DriveHandle;
use rekindle_format::ImageRef;
use serde_json::{Value, json};

use super::{MainLoop, Running, Step};
use crate::arch::Position;
use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::guest_link::{GuestLink, LinkState};
use crate::monitor::Phase;
use crate::patching::{KernelPatches, Vcpus, VerifiedPatch};

const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
const BETWEEN_PAUSES: Duration = Duration::from_millis(2);
/// The daemon and the fetching thread still tidy up. On busy cores a vCPU would wait behind them on its
/// way to the pause, while the others already stand still.
const AFTER_A_FETCH: Duration = Duration::from_millis(20);

impl MainLoop {
    pub(super) fn guest_link(
        &self,
        config: &Config,
        handles: &BTreeMap<String, DriveHandle>,
        state: LinkState,
    ) -> Arc<GuestLink> {
        let drive = config.drives().find_map(|drive| handles.get_key_value(&drive.id));
        let drive = drive.map(|(id, handle)| (id.clone(), handle.clone()));
        let main_loop = self.handle();
        let wake_main =
            Box::new(move || main_loop.submit(Box::new(Self::serve_guest_link), None).is_ok());
        GuestLink::new(
            self.monitor.clone(),
            self.options.daemon_socket.clone(),
            wake_main,
            drive,
            state,
        )
    }

    /// A patch that cannot be had stops the start, since the VM would have the hole that it closes.
    pub(super) fn patches_at_boot(
        &self,
        config: &Config,
    ) -> Result<(KernelPatches, LinkState), Error> {
        let mut kernel = KernelPatches::default();
        let mut link = LinkState::default();
        link.is_patching = config.patching.is_some();
        for name in config.patching.iter().flat_map(|patching| &patching.at_boot) {
            let verified = VerifiedPatch::fetch(
                &config.patch_spec(name),
                &self.options.daemon_socket,
                config.attestation.is_some(),
            )?;
            let release = verified.release.clone();
            match verified.patch.is_for_kernel() {
                true => kernel.apply_at_boot(verified).context(release)?,
                false => _ = link.services.apply(verified).context(release)?,
            }
        }
        Ok((kernel, link))
    }

    fn serve_guest_link(&mut self) -> Result<Step, Error> {
        self.running.iter().for_each(|running| running.machine.link().answer_call());
        self.running().iter().for_each(|running| running.take_offer());
        Ok(Step::Done(None))
    }
}

impl Running {
    fn take_offer(&self) {
        let link = self.machine.link();
        let Some(offer) = link.state().offer.take() else { return };
        let mut patches = self.kernel_patches.borrow_mut();
        patches.accept(offer, self.machine.memory(), self);
        for (verified, why) in patches.failures() {
            if self.patch_lines.borrow_mut().admit(Instant::now()) {
                tracing::error!("the patch {} is not applied: {why}", verified.release);
            }
        }
        let mut state = link.state();
        state.are_patches_due = state.offer.is_some();
    }

    pub fn ensure_patching(&self) -> Result<(), Error> {
        let is_on = self.machine.link().state().is_patching;
        ensure!(is_on, "patching is off; it takes PUT /rekindle/patching before the start");
        self.take_offer();
        Ok(())
    }

    pub fn list_patches(&self) -> Result<Value, Error> {
        self.ensure_patching()?;
        let kernel = self.kernel_patches.borrow();
        let mut patches = kernel.describe(self.machine.memory());
        let room = kernel.room();
        let state = self.machine.link().state();
        patches.extend(state.services.describe());
        let module = state.has_module;
        let agent = state.services.has_agent;
        Ok(json!({ "module": module, "agent": agent, "room": room, "patches": patches }))
    }

    pub fn apply_patch(&self, verified: VerifiedPatch) -> Result<Step, Error> {
        self.ensure_patching()?;
        let name = verified.release.clone();
        let link = self.machine.link();
        let failure = format!("cannot apply {name}");
        // First, so that no patch is ever in the guest and not in the log.
        self.machine
            .attestation()
            .map_or(Ok(()), |tpm| tpm.measure_patch(&verified))
            .context(&failure)?;
        if verified.patch.is_for_kernel() {
            std::thread::sleep(AFTER_A_FETCH);
            let applied =
                self.kernel_patches.borrow_mut().apply(verified, self.machine.memory(), self);
            return Ok(paused_for(&name, applied.context(failure)?));
        }
        ensure!(link.state().services.has_agent, "{failure}: the guest runs no rekindle-patcher");
        ensure!(self.monitor.phase() == Phase::Running, "{failure}: the microVM is paused");
        let generation = link.state().services.apply(verified).context(&failure)?;
        Ok(self.await_agent(name, generation, failure))
    }

    pub fn revert_patch(&self, name: &ImageRef) -> Result<Step, Error> {
        self.ensure_patching()?;
        let link = self.machine.link();
        let mut kernel = self.kernel_patches.borrow_mut();
        let state = link.state();
        let named = kernel.all().chain(state.services.all()).filter(|it| it.matches(name));
        let named = named.map(|it| (it.release.clone(), it.id, it.patch.is_for_kernel()));
        let mut named: Vec<_> = named.collect();
        drop(state);
        let short = &name.name;
        ensure!(named.len() <= 1, "several versions of {short} are applied; name one");
        let (name, id, is_for_kernel) =
            named.pop().context(format_args!("no such version of {short} is applied"))?;
        let failure = format!("cannot revert {name}");
        if is_for_kernel {
            let pause = kernel.revert(&id, self.machine.memory(), self).context(failure)?;
            self.machine.attestation().inspect(|tpm| tpm.measure_revert(&name));
            return Ok(paused_for(&name, pause));
        }
        ensure!(self.monitor.phase() == Phase::Running, "{failure}: the microVM is paused");
        let generation = link.state().services.revert(&id);
        self.machine.attestation().inspect(|tpm| tpm.measure_revert(&name));
        Ok(self.await_agent(name, generation, failure))
    }

    fn await_agent(&self, name: ImageRef, generation: u64, failure: String) -> Step {
        let link = self.machine.link().clone();
        link.notify();
        Step::wait_for(move || {
            let outcome =
                link.await_report(generation, AGENT_TIMEOUT).services.conclude(generation);
            if outcome.is_err() {
                // It has been taken back, and should be gone from the list by the time of the answer.
                let latest = link.state().services.generation();
                link.notify();
                drop(link.await_report(latest, AGENT_TIMEOUT / 12));
            }
            Ok(Some(json!({ "name": name, "processes": outcome.context(failure)? })))
        })
    }
}

fn paused_for(name: &ImageRef, pause: Duration) -> Step {
    Step::Done(Some(json!({ "name": name, "pause_us": pause.as_micros() as u64 })))
}

impl Vcpus for Running {
    fn while_paused<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        // Devices go on: they write to no code.
        let is_running = self.monitor.phase() == Phase::Running;
        self.machine.pause()?;
        let outcome = work();
        if is_running {
            self.machine.resume();
        }
        outcome
    }

    fn positions(&self, with_stacks: bool) -> Result<Vec<Position>, Error> {
        let positions = self.machine.vcpus().map(|vcpu| vcpu.position(with_stacks));
        positions.collect::<Result<_, _>>().context("cannot read a vCPU's registers")
    }

    fn let_run(&self) -> bool {
        std::thread::sleep(BETWEEN_PAUSES);
        self.monitor.phase() == Phase::Running
    }
}
