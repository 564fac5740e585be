//! The tenant's check. It goes from the quotes to the logs to what they say, and stops at the first
//! thing that does not conform.

use rekindle_devices::tpm::attester::Violation;
use rekindle_format::{Digest, ImageRef, Manifest, Signed};
use serde::Serialize;

use crate::checker::{self, PolicyChecker};
use crate::events::{self, BOOT_PCR, EventLog, IMA_PCR, RUN_PCR};
use crate::evidence::{Evidence, VmEvidence, host_nonce};
use crate::{Policy, ima, require};

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub release: ImageRef,
    /// The fingerprint of the host's key.
    pub host: Digest,
    pub ssh_host_key: String,
    pub measurements: usize,
    /// Each that has been applied during this boot, even if it has been reverted since.
    pub patches: Vec<ImageRef>,
}

/// `nonce` is the one that the verifier chose for this evidence.
pub fn verify(policy: &Policy, evidence: &Evidence, nonce: &Digest) -> Result<Verdict, Violation> {
    let Evidence { vm, host } = evidence;
    let forged = |whose| Violation::new(format!("the signature of the {whose} quote is wrong"));
    let of_vm = vm.quote.open().ok_or_else(|| forged("VM's"))?;
    let of_host = host.quote.open().ok_or_else(|| forged("host's"))?;
    require!(
        of_vm.nonce == nonce.0,
        "the VM's quote is not for this nonce: it is replayed or relayed"
    );
    let fingerprint = host.quote.fingerprint();
    require!(
        policy.host_keys.contains(&fingerprint),
        "the host's key {fingerprint} is not in the policy"
    );
    let is_tied = of_host.nonce == host_nonce(nonce, &vm.quote).0;
    require!(is_tied, "the host's quote vouches for another VM's TPM, or is replayed");
    require!(of_host.shows(&host.pcrs), "the host's PCRs do not match its quote");
    policy.check_host(&host.pcrs)?;

    let edited = || Violation::new("the logs do not match the VM's quote: they have been edited");
    let log = EventLog::decode(&vm.event_log).ok_or_else(edited)?;
    let (measurements, rest) = vm.measurements.as_chunks();
    let measurements = Vec::from_iter(measurements.iter().copied().map(Digest));
    let pcrs = [
        (BOOT_PCR, log.replay(BOOT_PCR)),
        (IMA_PCR, events::replay(measurements.iter().copied())),
        (RUN_PCR, log.replay(RUN_PCR)),
    ];
    (rest.is_empty() && of_vm.shows(&pcrs.into())).then_some(()).ok_or_else(edited)?;

    let mut checker = PolicyChecker::new(policy.clone());
    let release = checker.boot(&log, vm.manifest.as_deref(), &vm.files)?;
    check_measurements(&mut checker, vm, &measurements)?;
    let patches = check_patches(&checker, vm, &log)?;
    if let Some(reason) = log.value("violation") {
        return Err(Violation::new(reason.replace(char::is_control, " ")));
    }
    require!(measurements.len() >= 2, "the guest has not begun to measure what it runs");
    let is_enforced = log.value("rules") == Some(&policy.rules().to_string());
    require!(
        is_enforced,
        "the host guards the SSH key by other [run] rules or PCRs than the policy's"
    );
    Ok(Verdict {
        release,
        host: fingerprint,
        ssh_host_key: log.value("ssh-host-key").unwrap_or_default().replace(char::is_control, " "),
        measurements: measurements.len(),
        patches,
    })
}

fn check_measurements(
    checker: &mut PolicyChecker,
    vm: &VmEvidence,
    all: &[Digest],
) -> Result<(), Violation> {
    // One that this policy does not accept allows nothing.
    vm.permits.iter().for_each(|permit| drop(checker.permit(permit)));
    all.iter().enumerate().try_for_each(|(index, found)| {
        checker.measurement(index, found).map_err(|unnamed| {
            let named = vm.named.as_ref().filter(|(digest, _)| ima::measurement(digest) == *found);
            named.map_or(unnamed, |(digest, name)| checker::named(*digest, name))
        })
    })
}

fn check_patches(
    checker: &PolicyChecker,
    vm: &VmEvidence,
    log: &EventLog,
) -> Result<Vec<ImageRef>, Violation> {
    let shown =
        vm.patches.iter().filter_map(|text| Signed::<Manifest>::parse(text.as_bytes()).ok());
    let mut shown =
        std::collections::BTreeMap::from_iter(shown.map(|it| (it.id().to_string(), Some(it))));
    let mut names = Vec::new();
    for id in log.values("patch") {
        let missing = || Violation::new("the manifest of a measured patch is missing");
        // Each is checked once, however often it was applied.
        if let Some(signed) = shown.get_mut(id).ok_or_else(missing)?.take() {
            names.push(checker.patch(&signed)?);
        }
    }
    Ok(names)
}
