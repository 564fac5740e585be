//! Runs the state machines of `patching` on the machine, for the API and for the guest's module.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::drive::DriveHandle;
use rekindle_format::ImageRef;
use serde_json::{Value, json};

use super::{MainLoop, Running, Step};
use crate::arch::Position;
use crate::config::{ApplyBody, Config, RevertBody};
use crate::error::{Context, Error, ensure};
use crate::guest_link::{GuestLink, LinkState};
use crate::monitor::{Outcome, Phase};
use crate::patching::{KernelPatches, Listed, Services, Vcpus, VerifiedPatch};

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
        if let Ok(running) = self.running() {
            running.take_offer();
            running.glance_at_patches();
        }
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
        drop(patches);
        self.review_patches(None);
        let mut state = link.state();
        state.are_patches_due = state.offer.is_some();
    }

    pub fn ensure_patching(&self) -> Result<(), Error> {
        let is_on = self.machine.link().state().is_patching;
        ensure!(is_on, "patching is off; it takes PUT /rekindle/patching before the start");
        self.take_offer();
        Ok(())
    }

    /// What the main thread does by itself. It must not wait for a page of a published snapshot.
    pub(super) fn glance_at_patches(&self) {
        let link = self.machine.link();
        let is_running = self.monitor.phase() == Phase::Running;
        let is_called = link.state().services.tick(Instant::now(), is_running);
        is_called.then(|| link.notify());
        self.review(self.pager.is_none(), None);
    }

    fn review_patches(&self, leaving: Option<&ImageRef>) -> Vec<Listed> {
        self.review(true, leaving)
    }

    /// Finds out how the patches stand, and tells the metrics and the attester.
    fn review(&self, reads_memory: bool, leaving: Option<&ImageRef>) -> Vec<Listed> {
        let memory = reads_memory.then(|| &**self.machine.memory());
        let mut patches = self.kernel_patches.borrow().list(memory);
        let mut state = self.machine.link().state();
        patches.extend(state.services.list());
        state.has_patches = !patches.is_empty();
        drop(state);
        self.patch_counts.set(&patches);
        if let Some(tpm) = self.machine.attestation() {
            let staying = patches.iter().filter(|patch| Some(&patch.name) != leaving);
            tpm.measure_in_force(staying.filter_map(|patch| patch.in_force.clone()).collect());
        }
        patches
    }

    /// Does `then` once it is known whether the guest's agent still stands behind its reports.
    pub fn after_roll_call(
        &self,
        then: impl FnOnce(&Self) -> Result<Step, Error> + Send + 'static,
    ) -> Result<Step, Error> {
        let link = self.machine.link().clone();
        if self.monitor.phase() != Phase::Running || !link.state().services.has_agent() {
            return then(self);
        }
        link.state().services.call_roll(Instant::now());
        link.notify();
        Ok(Step::Blocking(Box::new(move || {
            link.await_roll_call();
            Ok(Box::new(|main| then(main.running()?)))
        })))
    }

    pub fn list_patches(&self) -> Value {
        let patches = self.review_patches(None);
        let state = self.machine.link().state();
        json!({
            "module": state.has_module,
            "agent": state.services.has_agent(),
            "preloading": state.services.is_preloading(),
            "room": self.kernel_patches.borrow().room(),
            "patches": patches,
        })
    }

    pub fn apply_patch(&self, verified: VerifiedPatch, body: ApplyBody) -> Result<Step, Error> {
        self.ensure_patching()?;
        if !verified.patch.is_for_kernel() {
            return self.after_roll_call(move |vm| vm.apply_to_services(verified, &body));
        }
        let name = verified.release.clone();
        if let Some(answer) = self.admit(&verified, &body)? {
            return Ok(Step::Done(Some(answer)));
        }
        std::thread::sleep(AFTER_A_FETCH);
        let applied = self.kernel_patches.borrow_mut().apply(verified, self.machine.memory(), self);
        self.review_patches(None);
        Ok(paused_for(&name, applied.context(format_args!("cannot apply {name}"))?))
    }

    /// Measures the patch, so that none is ever in the guest and not in the log. Returns an answer if
    /// the VM has no use for it.
    fn admit(&self, verified: &VerifiedPatch, body: &ApplyBody) -> Outcome {
        let name = &verified.release;
        if body.skip_unfit {
            let is_in_force = |it: &Listed| it.name == *name && it.in_force.as_ref() == Some(name);
            if self.review_patches(None).iter().any(is_in_force) {
                return unfit(name, true, Error::new("it is applied already"));
            }
            let kernel = self.kernel_patches.borrow();
            if verified.patch.is_for_kernel()
                && kernel.has_memory()
                && let Err(why) = kernel.check_build(verified, self.machine.memory())
            {
                return unfit(name, true, why);
            }
        }
        let measured = self.machine.attestation().map_or(Ok(()), |tpm| tpm.measure_patch(verified));
        measured.map(|()| None).context(format_args!("cannot apply {name}"))
    }

    fn apply_to_services(&self, verified: VerifiedPatch, body: &ApplyBody) -> Result<Step, Error> {
        if let Some(answer) = self.admit(&verified, body)? {
            return Ok(Step::Done(Some(answer)));
        }
        let name = verified.release.clone();
        let failure = format!("cannot apply {name}");
        ensure!(self.monitor.phase() == Phase::Running, "{failure}: the microVM is paused");
        let link = self.machine.link().clone();
        let mut state = link.state();
        let has_agent = state.services.has_agent();
        ensure!(has_agent, "{failure}: the guest runs no rekindle-patcher, or it does not answer");
        let allows_idle = body.allow_idle || state.services.all().any(|old| verified.replaces(old));
        let generation = state.services.apply(verified).context(&failure)?;
        drop(state);
        let skip_unfit = body.skip_unfit;
        Ok(self.await_agent(generation, move |services| match services.conclude(generation) {
            Ok(0) if !allows_idle => {
                services.take_back(generation);
                let why = "no process has its build ID, so it may be for another build; \
                           --allow-idle keeps it for programs that start later";
                let why = if skip_unfit { why.to_owned() } else { format!("{failure}: {why}") };
                unfit(&name, skip_unfit, Error::new(why))
            }
            count => Ok(Some(json!({ "name": name, "processes": count.context(failure)? }))),
        }))
    }

    pub fn revert_patch(
        &self,
        RevertBody { name, skip_unfit }: &RevertBody,
    ) -> Result<Step, Error> {
        if let Err(why) = self.ensure_patching() {
            return unfit(name, *skip_unfit, why).map(Step::Done);
        }
        let link = self.machine.link();
        let kernel = self.kernel_patches.borrow();
        let state = link.state();
        let named = kernel.all().chain(state.services.all()).filter(|it| it.matches(name));
        let named = named.map(|it| (it.release.clone(), it.id, it.patch.is_for_kernel()));
        let mut named: Vec<_> = named.collect();
        drop((state, kernel));
        let short = &name.name;
        ensure!(named.len() <= 1, "several versions of {short} are applied; name one");
        let Some((name, id, is_for_kernel)) = named.pop() else {
            let why = Error::new(format!("no such version of {short} is applied"));
            return unfit(name, *skip_unfit, why).map(Step::Done);
        };
        let failure = format!("cannot revert {name}");
        let is_running = self.monitor.phase() == Phase::Running;
        ensure!(is_for_kernel || is_running, "{failure}: the microVM is paused");
        // First, so that no verifier sees a patch that has gone.
        self.review_patches(Some(&name));
        if is_for_kernel {
            let pause = self.kernel_patches.borrow_mut().revert(&id, self.machine.memory(), self);
            self.review_patches(None);
            return Ok(paused_for(&name, pause.context(failure)?));
        }
        let generation = link.state().services.revert(&id);
        Ok(self.await_agent(generation, move |services| {
            let processes = services.conclude(generation).context(failure)?;
            Ok(Some(json!({ "name": name, "processes": processes })))
        }))
    }

    /// Does `conclude` once the agent has answered the order of that generation, or should have.
    fn await_agent(
        &self,
        generation: u64,
        conclude: impl FnOnce(&mut Services) -> Outcome + Send + 'static,
    ) -> Step {
        let link = self.machine.link().clone();
        self.review_patches(None);
        link.notify();
        Step::Blocking(Box::new(move || {
            let mut state = link.await_report(generation, AGENT_TIMEOUT);
            let outcome = conclude(&mut state.services);
            // What has been taken back should be gone from the list by the time of the answer.
            let latest = state.services.generation();
            let is_taken_back = latest != generation && state.services.is_unanswered(latest);
            drop(state);
            if is_taken_back {
                link.notify();
                drop(link.await_report(latest, AGENT_TIMEOUT / 12));
            }
            Ok(Box::new(|main| {
                main.running().iter().for_each(|vm| _ = vm.review_patches(None));
                outcome.map(Step::Done)
            }))
        }))
    }
}

/// The answer of a VM that has no use for a request.
pub fn unfit(name: &ImageRef, is_skipped: bool, why: Error) -> Outcome {
    match is_skipped {
        true => Ok(Some(json!({ "name": name, "skipped": why.to_string() }))),
        false => Err(why),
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
