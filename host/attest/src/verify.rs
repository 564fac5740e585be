//! The tenant's check. It goes from the quotes to the logs to what they say, and stops at the first
//! thing that does not conform.

use std::collections::{BTreeSet, HashMap};

use rekindle_devices::tpm::attester::{PermitStatus, Violation};
use rekindle_format::{Digest, ImageRef};
use serde::Serialize;

use crate::checker::PolicyChecker;
use crate::events::{self, BOOT_PCR, EventLog, IMA_PCR, RUN_PCR};
use crate::evidence::{Evidence, File, host_nonce};
use crate::{Policy, ima, patches, require};

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub release: ImageRef,
    /// The fingerprint of the host's key.
    pub host: Digest,
    pub ssh_host_key: String,
    pub measurements: usize,
    /// False for a release whose witness has no guard. Code can enter its guest unmeasured.
    pub guarded: bool,
    /// Those in force, as are the permits.
    pub patches: Vec<ImageRef>,
    pub permits: Vec<PermitStatus>,
}

/// Evidence whose quotes, logs and boot have been checked.
struct Genuine<'a> {
    release: ImageRef,
    log: EventLog,
    measurements: Vec<Digest>,
    checker: PolicyChecker,
    /// By their measurements.
    files: HashMap<Digest, &'a File>,
}

/// `nonce` is the one that the verifier chose for this evidence. `now` is in seconds since 1970.
pub fn verify(
    policy: &Policy,
    evidence: &Evidence,
    nonce: &Digest,
    now: u64,
) -> Result<Verdict, Violation> {
    let Genuine { release, log, measurements, mut checker, files } = open(policy, evidence, nonce)?;
    // One that this policy does not accept allows nothing.
    let refused = evidence.vm.permits.iter().filter_map(|it| checker.permits.add(it, now).err());
    let refused = refused.min_by_key(|why| why.reason.clone());
    let recorded = log.value("violation").map(|reason| reason.replace(char::is_control, " "));
    for (index, found) in measurements.iter().enumerate() {
        checker.measurement(index, found, files.get(found).copied()).map_err(|mut violation| {
            let digest = violation.digest.map(|digest| digest.to_string());
            // The attester knows if a permit has ended.
            let own = recorded.as_ref().filter(|it| digest.is_some_and(|its| it.contains(&its)));
            match (own, &refused) {
                (Some(own), _) => violation.reason.clone_from(own),
                (_, Some(refused)) => violation.reason += &format!("; {refused}"),
                _ => {}
            }
            violation
        })?;
    }
    let patches = patches::in_force(&checker, &evidence.vm.patches, &log)?;
    recorded.map_or(Ok(()), |reason| Err(Violation::new(reason)))?;
    require!(measurements.len() >= 2, "the guest has not begun to measure what it runs");
    let is_enforced = log.value("rules") == Some(&policy.rules().to_string());
    require!(
        is_enforced,
        "the host guards the SSH key by other [run] rules or PCRs than the policy's"
    );
    policy.check_patches(&patches)?;
    Ok(Verdict {
        release,
        host: evidence.host.quote.fingerprint(),
        ssh_host_key: log.value("ssh-host-key").unwrap_or_default().replace(char::is_control, " "),
        measurements: measurements.len(),
        guarded: checker.is_guarded,
        patches,
        permits: checker.permits.list(),
    })
}

/// What the policy's `digests` must be for all that has run to conform without a permit: its own, with
/// no names, and then the files in the order in which they ran.
pub fn draft(policy: &Policy, evidence: &Evidence, nonce: &Digest) -> Result<Vec<File>, Violation> {
    let Genuine { measurements, checker, files, .. } = open(policy, evidence, nonce)?;
    let mut draft = Vec::from_iter(policy.digests.iter().map(|digest| (*digest, String::new())));
    let mut seen = BTreeSet::new();
    for (index, found) in measurements.iter().enumerate() {
        if checker.is_unlisted(index, found) && seen.insert(found) {
            let unnamed =
                || format!("the guest has not named the file with the measurement {found}");
            draft.push(File::clone(files.get(found).ok_or_else(|| Violation::new(unnamed()))?));
        }
    }
    Ok(draft)
}

fn open<'a>(
    policy: &Policy,
    evidence: &'a Evidence,
    nonce: &Digest,
) -> Result<Genuine<'a>, Violation> {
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
    checker.is_guarded = log.value("guard").is_some();
    let named = vm.named.iter().chain(&vm.later_named);
    let files = named.map(|file| (ima::measurement(&file.0), file)).collect();
    Ok(Genuine { release, log, measurements, checker, files })
}
