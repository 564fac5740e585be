//! One boot of one VM: its TPM, its logs, and whether it conforms.
//!
//! The logs always give the TPM's PCRs. The first violation is final, and is measured too, so that no
//! later permit hides it from a verifier.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rekindle_devices::tpm::attester::{BootReport, MAX_TPM_MESSAGE, State, Status, Violation};
use rekindle_format::{Digest, ImageRef, Manifest, Signed};
use rekindle_trust::HostTpm;
use rekindle_witness::{Guarded, Question, message};

use crate::checker::{self, PolicyChecker};
use crate::events::{BOOT_PCR, Event, EventLog, QUOTED_PCRS, RUN_PCR};
use crate::evidence::VmEvidence;
use crate::measurements::{MAX_MEASUREMENTS, Measurements};
use crate::permits::Ended;
use crate::tpm::{GuestCommand, Tpm, wire};
use crate::{HostKey, patches, require};

const MAX_EVENTS: usize = 4096;
const MAX_PATCHES: usize = 256;
const MAX_MANIFEST_BYTES: usize = 16 << 20;
/// A guest shuts its TPM down as it powers off, and that is no news to its monitor.
const TIME_TO_POWER_OFF: Duration = Duration::from_secs(10);
const FAILURE: u32 = 0x101;

/// What a VM with a policy has.
pub(crate) struct Enforcement {
    pub checker: PolicyChecker,
    pub key: HostKey,
    /// If the policy names PCRs of the host's.
    pub host: Option<HostTpm>,
}

pub(crate) struct Session {
    tpm: Tpm,
    enforcement: Option<Enforcement>,
    log: EventLog,
    measurements: Measurements,
    guard: Option<Guarded>,
    manifest: Option<String>,
    files: Vec<u8>,
    patches: BTreeMap<Digest, String>,
    in_force: Vec<ImageRef>,
    violation: Option<Violation>,
    /// The index of the measurement that was the violation, until the guest has named its file.
    unnamed: Option<usize>,
    is_announced: bool,
    announce_at: Option<Instant>,
    signatures: u64,
    refused_signatures: u64,
}

impl Session {
    pub fn new(tpm: Tpm, enforcement: Option<Enforcement>) -> Self {
        Self {
            tpm,
            enforcement,
            log: EventLog::default(),
            measurements: Measurements::default(),
            guard: None,
            manifest: None,
            files: Vec::new(),
            patches: BTreeMap::new(),
            in_force: Vec::new(),
            violation: None,
            unnamed: None,
            is_announced: false,
            announce_at: None,
            signatures: 0,
            refused_signatures: 0,
        }
    }

    pub fn has_booted(&self) -> bool {
        self.log.value("kernel").is_some()
    }

    /// An error means that the boot could not be measured. One that does not conform is a violation.
    pub fn boot(&mut self, report: BootReport, files: Vec<u8>) -> Result<(), Violation> {
        require!(!self.has_booted(), "this TPM has served a boot already");
        let release = report.manifest.as_deref().map(parse_manifest).transpose()?;
        let digests = [
            ("release", release.map(|signed| signed.id())),
            ("root", report.root),
            ("kernel", Some(report.kernel)),
            ("relocations", report.relocations),
            ("initrd", report.initrd),
        ];
        let digests =
            digests.into_iter().filter_map(|(key, it)| Some(Event::new(BOOT_PCR, key, it?)));
        let mut events = Vec::from_iter(digests);
        events.push(Event::new(BOOT_PCR, "cmdline", report.cmdline));
        events.extend(report.keeps_overlay.then(|| Event::new(BOOT_PCR, "overlay", "kept")));
        if let Some(Enforcement { checker, key, .. }) = &self.enforcement {
            events.push(Event::new(RUN_PCR, "rules", checker.policy.rules()));
            events.push(Event::new(RUN_PCR, "ssh-host-key", key.public()));
        }
        events.into_iter().try_for_each(|event| self.measure(event))?;
        self.manifest = report.manifest;
        self.files = files;

        let Some(enforcement) = &mut self.enforcement else { return Ok(()) };
        let host = enforcement.check_host().map_err(Violation::new)?;
        let boot = enforcement.checker.boot(&self.log, self.manifest.as_deref(), &self.files);
        host.and(boot).err().into_iter().for_each(|violation| self.violate(violation));
        Ok(())
    }

    /// Where the guest names the file, if the command measures one that is not listed.
    pub fn address_of_name(&self, command: &[u8]) -> Option<u64> {
        let GuestCommand::Measurement(digest) = GuestCommand::parse(command) else { return None };
        let checker = &self.enforcement.as_ref()?.checker;
        checker.is_unlisted(self.measurements.all.len(), &digest).then_some(self.guard?.page)
    }

    /// Returns the response to a command of the guest's. `name` is what lies at [`Self::address_of_name`].
    pub fn serve(&mut self, command: &[u8], name: &[u8], now: Instant) -> Vec<u8> {
        let command_kind = GuestCommand::parse(command);
        // A guest that goes on after shutting its TPM down is not powering off.
        self.announce_at.take_if(|_| command_kind != GuestCommand::Shutdown);
        let response = match command_kind {
            GuestCommand::Refused(code) => return message(code, b""),
            GuestCommand::Question(question, body) => {
                return self
                    .answer(question, body)
                    .map_or(message(FAILURE, b""), |it| message(0, &it));
            }
            GuestCommand::Measurement(digest) => self.extend(digest, command, name),
            GuestCommand::Shutdown => {
                if self.violation.is_none() {
                    self.announce_at = Some(now + TIME_TO_POWER_OFF);
                }
                self.violate(Violation::new(
                    "the guest has shut its TPM down, and measures no more",
                ));
                self.relay(command)
            }
            GuestCommand::Flush(handle) if self.guard.is_some_and(|it| it.session == handle) => {
                self.violate(Violation::new(
                    "the guest has ended its witness, and with it the guard",
                ));
                self.relay(command)
            }
            GuestCommand::Flush(_) | GuestCommand::Other => self.relay(command),
        };
        let response = response.map_err(|violation| self.violate(violation)).ok();
        response.filter(|it| it.len() <= MAX_TPM_MESSAGE).unwrap_or_else(|| message(FAILURE, b""))
    }

    /// The guest's kernel runs the file even if this fails, so it is judged first.
    fn extend(
        &mut self,
        digest: Digest,
        command: &[u8],
        name: &[u8],
    ) -> Result<Vec<u8>, Violation> {
        let index = self.measurements.all.len();
        if let Some(Enforcement { checker, .. }) = &self.enforcement {
            if checker.is_unlisted(index, &digest) {
                self.measurements.note_unlisted(digest);
                self.measurements.note_names(name);
            }
            let verdict = checker.measurement(index, &digest, self.measurements.file(&digest));
            if let (Err(violation), None) = (verdict, &self.violation) {
                self.unnamed = violation.digest.is_none().then_some(index);
                self.violate(violation);
            }
        }
        require!(
            index < MAX_MEASUREMENTS,
            "the guest has made over {MAX_MEASUREMENTS} measurements"
        );
        let response = self.relay(command)?;
        require!(wire::code(&response) == Some(0), "the TPM has refused a measurement");
        self.measurements.all.push(digest);
        Ok(response)
    }

    fn relay(&mut self, command: &[u8]) -> Result<Vec<u8>, Violation> {
        self.tpm.relay(command).map_err(tpm_failed)
    }

    fn answer(&mut self, question: Question, body: &[u8]) -> Option<Vec<u8>> {
        let state = self.state();
        let enforcement = self.enforcement.as_ref()?;
        match question {
            Question::HostKey => Some(format!("{}\n", enforcement.key.public()).into_bytes()),
            Question::MayEnter => enforcement.checker.policy.allows_exec().then(Vec::new),
            Question::Names => {
                self.measurements.note_names(body);
                let named = self.unnamed.and_then(|index| {
                    let found = self.measurements.all.get(index)?;
                    let file = self.measurements.file(found)?;
                    enforcement.checker.measurement(index, found, Some(file)).err()
                });
                if let Some(violation) = named {
                    tracing::warn!("{violation}");
                    self.violation = Some(violation);
                    self.unnamed = None;
                }
                Some(Vec::new())
            }
            // Later, some other program than the witness may be asking.
            Question::Guarded if self.measurements.all.len() > 1 || self.guard.is_some() => None,
            Question::Guarded => {
                self.guard = Some(Guarded::decode(body)?);
                self.measure(Event::new(RUN_PCR, "guard", 1)).ok()?;
                self.enforcement.as_mut()?.checker.is_guarded = true;
                Some(Vec::new())
            }
            Question::Agent => {
                let mut host = Ok(Ok(()));
                let answer = enforcement.key.answer(body, || {
                    if state == State::Conforming {
                        host = enforcement.check_host();
                    }
                    let may_sign = state == State::Conforming && host == Ok(Ok(()));
                    *if may_sign { &mut self.signatures } else { &mut self.refused_signatures } +=
                        1;
                    may_sign
                });
                if let Ok(Err(violation)) = host {
                    self.violate(violation);
                }
                Some(answer)
            }
        }
    }

    pub fn patch(&mut self, manifest: String) -> Result<(), Violation> {
        let signed = parse_manifest(&manifest)?;
        self.enforcement.iter().try_for_each(|it| it.checker.patch(&signed).map(drop))?;
        let bytes = self.patches.values().map(String::len).sum::<usize>() + manifest.len();
        let has_room = self.patches.contains_key(&signed.id())
            || self.patches.len() < MAX_PATCHES && bytes <= MAX_MANIFEST_BYTES;
        require!(has_room && self.log.0.len() < MAX_EVENTS, "the VM's event log has no more room");
        self.measure(Event::new(RUN_PCR, "patch", signed.id()))?;
        self.patches.insert(signed.id(), manifest);
        Ok(())
    }

    /// Once the log is full, patches still leave, and none comes.
    pub fn set_in_force(&mut self, mut patches: Vec<ImageRef>) -> Result<(), Violation> {
        let has_room = self.log.0.len() < 2 * MAX_EVENTS && patches.len() <= MAX_PATCHES;
        patches.retain(|patch| has_room || self.in_force.contains(patch));
        let events = patches::changes(&self.in_force, &patches);
        self.in_force = patches;
        let measured = events.into_iter().try_for_each(|event| self.measure(event));
        measured.inspect_err(|violation| self.violate(violation.clone()))
    }

    /// Takes a permit or a revocation. `date` is in seconds since 1970.
    pub fn permit(&mut self, text: &str, date: u64) -> Result<(), Violation> {
        let enforcement =
            self.enforcement.as_mut().ok_or_else(|| Violation::new("the VM has no policy"))?;
        enforcement.checker.permits.add(text, date)?;
        self.end_permits(date);
        Ok(())
    }

    /// IMA measures a file only once, so one that has run could go on running, or run again, unseen.
    pub fn end_permits(&mut self, date: u64) {
        let Some(Enforcement { checker, .. }) = &mut self.enforcement else { return };
        let violation = checker.permits.take_ended(date).iter().find_map(|ended| {
            let Ended { news, measurements } = ended;
            let mut unlisted = self.measurements.unlisted();
            let found =
                unlisted.find(|it| measurements.contains(it) && !checker.permits.allow(it))?;
            Some(checker::has_run(found, self.measurements.file(found), &format!("whose {news}")))
        });
        violation.into_iter().for_each(|violation| self.violate(violation));
    }

    pub fn evidence(&mut self, nonce: &Digest) -> Result<VmEvidence, String> {
        let quote = self.tpm.quote(&QUOTED_PCRS, nonce);
        let permits = self.enforcement.iter().flat_map(|it| it.checker.permits.texts());
        let measurements = &self.measurements;
        let mut named = measurements.unlisted().filter_map(|it| measurements.file(it).cloned());
        Ok(VmEvidence {
            quote: quote.map_err(|why| format!("the VM's TPM gives no quote: {why}"))?,
            event_log: self.log.encode(),
            measurements: measurements.all.iter().flat_map(|digest| digest.0).collect(),
            manifest: self.manifest.clone(),
            files: self.files.clone(),
            patches: self.patches.values().cloned().collect(),
            permits: permits.map(str::to_owned).collect(),
            named: named.next(),
            later_named: named.collect(),
        })
    }

    pub fn status(&self) -> Status {
        Status {
            state: self.state(),
            violation: self.violation.clone(),
            ssh_host_key: self.enforcement.as_ref().map(|it| it.key.public()),
            measurements: self.measurements.all.len() as u64,
            signatures: self.signatures,
            refused_signatures: self.refused_signatures,
            permits: self.enforcement.iter().flat_map(|it| it.checker.permits.list()).collect(),
        }
    }

    /// The violation, once, when the monitor is to hear of it.
    pub fn take_announcement(&mut self, now: Instant) -> Option<Violation> {
        self.announce_at.take_if(|at| *at <= now);
        let violation =
            self.violation.clone().filter(|_| self.announce_at.is_none() && !self.is_announced);
        self.is_announced |= violation.is_some();
        violation
    }

    fn state(&self) -> State {
        match (&self.enforcement, &self.violation) {
            (None, _) => State::Unjudged,
            (_, Some(_)) => State::Violated,
            // The first only shows that IMA has found the TPM, and not yet that it has its policy.
            _ if self.measurements.all.len() < 2 => State::Starting,
            (Some(it), _) if it.checker.policy.check_patches(&self.in_force).is_err() => {
                State::Unpatched
            }
            _ => State::Conforming,
        }
    }

    fn measure(&mut self, event: Event) -> Result<(), Violation> {
        self.tpm.extend(event.pcr, &event.digest()).map_err(tpm_failed)?;
        self.log.0.push(event);
        Ok(())
    }

    fn violate(&mut self, violation: Violation) {
        if self.enforcement.is_some() && self.violation.is_none() {
            // A TPM that fails gives no quote either.
            let _ = self.measure(Event::new(RUN_PCR, "violation", &violation));
            self.violation = Some(violation);
        }
    }
}

impl Enforcement {
    /// The outer error is a TPM that cannot be read, which shows nothing either way.
    fn check_host(&self) -> Result<Result<(), Violation>, String> {
        let policy = &self.checker.policy;
        let pcrs = self.checker.policy.host_pcrs();
        let values = self.host.as_ref().map(|host| host.read(pcrs)).transpose()?;
        Ok(policy.check_host(&values.unwrap_or_default()))
    }
}

fn parse_manifest(text: &str) -> Result<Signed<Manifest>, Violation> {
    Signed::parse(text.as_bytes()).map_err(Violation::new)
}

fn tpm_failed(why: std::io::Error) -> Violation {
    Violation::new(format!("the VM's TPM has failed: {why}"))
}
