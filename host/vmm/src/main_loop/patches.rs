//! Runs the state machines of `patching` on the machine, for the API and for the guest's module.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::drive::DriveHandle;
use rekindle_format::ImageRef;
use serde_json::{Value, json};

use super::{MainLoop, Running};
use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::guest_link::{GuestLink, LinkState};
use crate::monitor::{Phase, Step};
use crate::patching::{Fetched, KernelPatches, Position, Processors, Stack};

const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
const BETWEEN_PAUSES: Duration = Duration::from_millis(2);
/// The daemon and the fetching thread still tidy up. On busy cores a vCPU would wait behind them on its
/// way to the pause, while the others already stand still.
const AFTER_A_FETCH: Duration = Duration::from_millis(20);
const FIVE_LEVELS: u64 = 1 << 12;

impl MainLoop {
    pub(super) fn guest_link(
        &self,
        config: &Config,
        handles: &BTreeMap<String, DriveHandle>,
        state: LinkState,
    ) -> Arc<GuestLink> {
        let drive = config.drives().find_map(|drive| handles.get_key_value(&drive.id));
        GuestLink::new(self, drive.map(|(id, handle)| (id.clone(), handle.clone())), state)
    }

    /// A patch that cannot be had stops the start, since the VM would have the hole that it closes.
    pub(super) fn patches_at_boot(
        &self,
        config: &Config,
    ) -> Result<(KernelPatches, LinkState), Error> {
        let (mut kernel, mut link) = (KernelPatches::default(), LinkState::default());
        link.is_patching = config.patching.is_some();
        for name in config.patching.iter().flat_map(|patching| &patching.at_boot) {
            let fetched = Fetched::fetch(
                &config.patch_spec(name),
                &self.options.daemon_socket,
                config.attestation.is_some(),
            )?;
            let release = fetched.release.clone();
            match fetched.patch.is_for_kernel() {
                true => kernel.apply_at_boot(fetched).context(release)?,
                false => _ = link.services.apply(fetched).context(release)?,
            }
        }
        Ok((kernel, link))
    }

    pub(crate) fn attend_to_guest(&mut self) {
        self.running.iter().for_each(|running| running.machine.link().answer_call());
        self.running().iter().for_each(|running| running.take_offer());
    }
}

impl Running {
    fn take_offer(&self) {
        let link = self.machine.link();
        let Some(offer) = link.state().offer.take() else { return };
        let mut patches = self.kernel_patches.borrow_mut();
        patches.accept(offer, self.machine.memory(), self);
        for (fetched, why) in patches.failures() {
            if self.patch_lines.borrow_mut().admit(Instant::now()) {
                tracing::error!("the patch {} is not applied: {why}", fetched.release);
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
        let (mut patches, room) = (kernel.describe(self.machine.memory()), kernel.room());
        let state = self.machine.link().state();
        patches.extend(state.services.describe());
        let (module, agent) = (state.has_module, state.services.has_agent);
        Ok(json!({ "module": module, "agent": agent, "room": room, "patches": patches }))
    }

    pub fn apply_patch(&self, fetched: Fetched) -> Result<Step, Error> {
        self.ensure_patching()?;
        let (name, link) = (fetched.release.clone(), self.machine.link());
        let failure = format!("cannot apply {name}");
        // First, so that no patch is ever in the guest and not in the log.
        self.machine
            .attestation()
            .map_or(Ok(()), |tpm| tpm.measure_patch(&fetched))
            .context(&failure)?;
        if fetched.patch.is_for_kernel() {
            std::thread::sleep(AFTER_A_FETCH);
            let applied =
                self.kernel_patches.borrow_mut().apply(fetched, self.machine.memory(), self);
            return Ok(paused_for(&name, applied.context(failure)?));
        }
        ensure!(link.state().services.has_agent, "{failure}: the guest runs no rekindle-patcher");
        ensure!(self.monitor.phase() == Phase::Running, "{failure}: the microVM is paused");
        let generation = link.state().services.apply(fetched).context(&failure)?;
        Ok(self.await_agent(name, generation, failure))
    }

    pub fn revert_patch(&self, name: &ImageRef) -> Result<Step, Error> {
        self.ensure_patching()?;
        let (link, mut kernel) = (self.machine.link(), self.kernel_patches.borrow_mut());
        let state = link.state();
        let named = kernel.all().chain(state.services.all()).filter(|it| it.answers_to(name));
        let named = named.map(|it| (it.release.clone(), it.id, it.patch.is_for_kernel()));
        let mut named: Vec<_> = named.collect();
        drop(state);
        let short = &name.name;
        ensure!(named.len() <= 1, "several versions of {short} are applied; name one");
        let (name, id, is_for_kernel) = named
            .pop()
            .ok_or_else(|| Error::new(format!("no such version of {short} is applied")))?;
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
        Step::Aside(Box::new(move || {
            let outcome =
                link.await_report(generation, AGENT_TIMEOUT).services.conclude(generation);
            if outcome.is_err() {
                // It has been taken back, and should be gone from the list by the time of the answer.
                let latest = link.state().services.generation();
                link.notify();
                drop(link.await_report(latest, AGENT_TIMEOUT / 12));
            }
            let answer = json!({ "name": name, "processes": outcome.context(failure)? });
            Ok(Box::new(|_| Ok(Step::Done(Some(answer)))))
        }))
    }
}

fn paused_for(name: &ImageRef, pause: Duration) -> Step {
    Step::Done(Some(json!({ "name": name, "pause_us": pause.as_micros() as u64 })))
}

impl Processors for Running {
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
        let positions = self.machine.vcpus().map(|vcpu| {
            let registers = vcpu.registers()?;
            let special = with_stacks.then(|| vcpu.fd.get_sregs()).transpose()?;
            let stack = special.filter(|special| special.cs.dpl == 0).map(|special| Stack {
                pointer: registers.rsp,
                page_table: special.cr3,
                levels: if special.cr4 & FIVE_LEVELS == 0 { 4 } else { 5 },
            });
            Ok(Position { instruction: registers.rip, stack })
        });
        positions
            .collect::<Result<_, kvm_ioctls::Error>>()
            .context("cannot read a vCPU's registers")
    }

    fn let_run(&self) -> bool {
        std::thread::sleep(BETWEEN_PAUSES);
        self.monitor.phase() == Phase::Running
    }
}
