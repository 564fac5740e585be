//! The permits that are in force for one VM. Times are in seconds since 1970.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rekindle_devices::tpm::attester::{PermitStatus, Violation};
use rekindle_format::{Digest, Document, ImageName, Permit, PublicKey, Revocation, Signed};
use rekindle_trust::date;

use crate::{Policy, ima, require};

const MAX_PERMITS: usize = 1024;
const MAX_BYTES: usize = 16 << 20;
const MAX_REVOKED: usize = 1 << 16;

pub(crate) struct Permits {
    image: ImageName,
    signers: BTreeSet<PublicKey>,
    in_force: BTreeMap<Digest, InForce>,
    revoked: BTreeSet<Digest>,
}

struct InForce {
    text: String,
    label: String,
    expires: Option<u64>,
    measurements: HashSet<Digest>,
}

/// A permit that has just ceased to be in force.
#[derive(Debug)]
pub(crate) struct Ended {
    /// As in `permit "tool" (0123456789abcdef) is revoked`.
    pub news: String,
    pub measurements: HashSet<Digest>,
}

impl InForce {
    /// Why it cannot be in force, if that is so.
    fn end(&self, id: &Digest, revoked: &BTreeSet<Digest>, now: u64) -> Option<String> {
        let cause = match self.expires.filter(|&expires| expires <= now) {
            _ if revoked.contains(id) => "is revoked".to_owned(),
            expires => format!("expired at {}", date(expires?)),
        };
        Some(format!("permit {:?} ({:.16}) {cause}", self.label, id.to_string()))
    }
}

impl Permits {
    pub fn new(policy: &Policy) -> Self {
        Self {
            image: policy.image.clone(),
            signers: policy.run_signers.clone(),
            in_force: BTreeMap::new(),
            revoked: policy.revoked_permits.clone(),
        }
    }

    /// Takes a permit or a revocation. The latter has its effect at the next [`Self::take_ended`].
    pub fn add(&mut self, text: &str, now: u64) -> Result<(), Violation> {
        if text.starts_with(&format!("rekindle-{} ", Revocation::KIND)) {
            let (_, Revocation { permits, .. }) = self.open(text, |it: &Revocation| &it.name)?;
            let has_room = self.revoked.union(&permits).count() <= MAX_REVOKED;
            require!(has_room, "the VM knows of {MAX_REVOKED} revoked permits, which is the most");
            self.revoked.extend(permits);
            return Ok(());
        }
        let (id, Permit { files, label, expires, .. }) = self.open(text, |it: &Permit| &it.name)?;
        let measurements = files.iter().map(ima::measurement).collect();
        let permit = InForce { text: text.to_owned(), label, expires, measurements };
        if let Some(news) = permit.end(&id, &self.revoked, now) {
            return Err(Violation::new(format!("the {news}")));
        }
        let bytes: usize = self.texts().map(str::len).sum();
        let has_room = self.in_force.len() < MAX_PERMITS && bytes + text.len() <= MAX_BYTES;
        require!(
            has_room || self.in_force.contains_key(&id),
            "the VM has {MAX_PERMITS} permits in force, or 16 MiB of them; revoke some"
        );
        self.in_force.entry(id).or_insert(permit);
        Ok(())
    }

    fn open<T: Document>(
        &self,
        text: &str,
        image_of: fn(&T) -> &ImageName,
    ) -> Result<(Digest, T), Violation> {
        let signed = Signed::<T>::parse(text.as_bytes()).map_err(Violation::new)?;
        let (document, _) =
            signed.verify(|key| self.signers.contains(key)).map_err(Violation::new)?;
        let name = image_of(&document);
        require!(*name == self.image, "the {} is for another image, {name}", T::KIND);
        Ok((signed.id(), document))
    }

    pub fn take_ended(&mut self, now: u64) -> Vec<Ended> {
        let mut ended = Vec::new();
        self.in_force.retain(|id, permit| {
            let Some(news) = permit.end(id, &self.revoked, now) else { return true };
            ended.push(Ended { news, measurements: std::mem::take(&mut permit.measurements) });
            false
        });
        ended
    }

    pub fn allow(&self, measurement: &Digest) -> bool {
        self.in_force.values().any(|permit| permit.measurements.contains(measurement))
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.in_force.values().map(|permit| permit.text.as_str())
    }

    pub fn list(&self) -> Vec<PermitStatus> {
        let describe = |(id, permit): (&Digest, &InForce)| PermitStatus {
            id: *id,
            label: permit.label.clone(),
            files: permit.measurements.len(),
            expires: permit.expires.map(date),
        };
        self.in_force.iter().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::SecretKey;

    use super::*;

    fn sign<T: Document>(document: &T, seed: u8) -> Signed<T> {
        Signed::sign(document, &SecretKey::from_seed([seed; 32])).unwrap()
    }

    fn permit(number: u32, expires: Option<u64>) -> (Signed<Permit>, Digest) {
        let file = Digest::of(&number.to_le_bytes());
        let name = "web".parse().unwrap();
        let label = format!("tool{number}");
        let permit = Permit { name, files: [file].into(), label, issued: None, expires };
        (sign(&permit, 1), ima::measurement(&file))
    }

    fn revocation(permit: &Signed<Permit>, seed: u8) -> String {
        let revocation = Revocation { name: "web".parse().unwrap(), permits: [permit.id()].into() };
        sign(&revocation, seed).as_str().to_owned()
    }

    fn permits() -> Permits {
        let key = |_: &_| Ok(SecretKey::from_seed([1; 32]).public());
        Permits::new(&Policy::parse("image = 'web'\nsigners = ['a']", key).unwrap())
    }

    #[test]
    fn one_that_has_expired_allows_nothing_and_is_refused_by_name() {
        let mut permits = permits();
        let (signed, measurement) = permit(1, Some(100));
        permits.add(signed.as_str(), 99).unwrap();
        assert!(permits.take_ended(99).is_empty() && permits.allow(&measurement));
        assert_eq!(permits.take_ended(100)[0].measurements, [measurement].into());
        assert!(!permits.allow(&measurement));
        let id = &signed.id().to_string()[..16];
        assert_eq!(
            permits.add(signed.as_str(), 100).unwrap_err().reason,
            format!("the permit \"tool1\" ({id}) expired at 1970-01-01T00:01:40Z")
        );
    }

    #[test]
    fn a_signers_revocation_is_for_good_and_makes_room() {
        let mut permits = permits();
        let all = Vec::from_iter((0..=MAX_PERMITS as u32).map(|number| permit(number, None).0));
        all[1..].iter().for_each(|signed| permits.add(signed.as_str(), 0).unwrap());
        assert!(permits.add(all[0].as_str(), 0).unwrap_err().reason.contains("revoke some"));
        assert!(permits.add(&revocation(&all[7], 2), 0).is_err());
        assert!(permits.take_ended(0).is_empty());

        permits.add(&revocation(&all[7], 1), 0).unwrap();
        assert_eq!(permits.take_ended(0).len(), 1);
        let refusal = permits.add(all[7].as_str(), 0).unwrap_err().reason;
        assert!(refusal.contains("tool7") && refusal.ends_with("is revoked"), "{refusal}");
        permits.add(all[0].as_str(), 0).unwrap();
        assert_eq!(permits.list().len(), MAX_PERMITS);
    }
}
