//! Quotes by a key that the TPM derives from its endorsement seed each time, so none is stored.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_format::Digest;
use tss_esapi::attributes::ObjectAttributes;
use tss_esapi::constants::Tss2ResponseCodeKind as Code;
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::structures::{
    CreatePrimaryKeyResult, EccPoint, EccScheme, HashScheme, PcrSelectionList, PcrSlot, Public,
    PublicEccParameters, SignatureScheme,
};
use tss_esapi::traits::Marshall;
use tss_esapi::{Context, Error};

use super::{Device, PASSWORD, code};
use crate::pcrs::Pcrs;
use crate::{AnchorError, PCR_COUNT, SignedPcrs, pad_scalar};

const SHA256: HashingAlgorithm = HashingAlgorithm::Sha256;
/// A host that runs IMA may extend a PCR while it is quoted.
const ATTEMPTS: usize = 3;

impl Device {
    fn values(
        &self,
        context: &mut Context,
        pcrs: &BTreeSet<u8>,
    ) -> Result<BTreeMap<u8, Digest>, AnchorError> {
        let read = |&pcr: &u8| {
            let lacks = || self.unavailable(format!("its SHA-256 bank has no PCR {pcr}"));
            (pcr < PCR_COUNT).then_some(()).ok_or_else(lacks)?;
            let read = selection(&[pcr].into()).and_then(|selection| context.pcr_read(selection));
            let (_, _, digests) = read.map_err(|error| self.explain(error))?;
            let digest = digests.value().first().and_then(|digest| digest.value().try_into().ok());
            Ok((pcr, Digest(digest.ok_or_else(lacks)?)))
        };
        pcrs.iter().map(read).collect()
    }

    fn quote_with(
        &self,
        context: &mut Context,
        key: &CreatePrimaryKeyResult,
        pcrs: &BTreeSet<u8>,
        nonce: &Digest,
    ) -> Result<SignedPcrs, AnchorError> {
        let Public::Ecc { unique, .. } = &key.out_public else {
            return Err(self.unavailable("it has made a key of another kind"));
        };
        let point = [vec![4], pad_scalar(unique.x()), pad_scalar(unique.y())].concat();
        for _ in 0..ATTEMPTS {
            let values = self.values(context, pcrs)?;
            let quoted = context.execute_with_session(PASSWORD, |context| {
                let nonce = nonce.0.to_vec().try_into()?;
                let scheme = SignatureScheme::Null;
                let (message, signature) =
                    context.quote(key.key_handle, nonce, scheme, selection(pcrs)?)?;
                Ok((message.marshall()?, signature.marshall()?))
            });
            let (message, signature) = quoted.map_err(|error| self.explain(error))?;
            if self.values(context, pcrs)? == values {
                return Ok(SignedPcrs { key: point, message, signature, values });
            }
        }
        Err(self.unavailable("its PCRs keep changing"))
    }
}

impl Pcrs for Device {
    fn read(&self, pcrs: &BTreeSet<u8>) -> Result<BTreeMap<u8, Digest>, AnchorError> {
        self.values(&mut self.connect()?, pcrs)
    }

    fn quote(&self, pcrs: &BTreeSet<u8>, nonce: &Digest) -> Result<SignedPcrs, AnchorError> {
        // Dropping it removes the key from the TPM.
        let mut context = self.connect()?;
        let key = context.execute_with_session(PASSWORD, |context| {
            context.create_primary(Hierarchy::Endorsement, template()?, None, None, None, None)
        });
        let key = key.map_err(|error| match code(error) {
            Some(Code::BadAuth | Code::AuthFail) => {
                self.unavailable("its endorsement hierarchy has a password")
            }
            _ => self.explain(error),
        })?;
        self.quote_with(&mut context, &key, pcrs, nonce)
    }
}

fn selection(pcrs: &BTreeSet<u8>) -> Result<PcrSelectionList, Error> {
    let slots = pcrs.iter().map(|&pcr| PcrSlot::try_from(1_u32 << pcr.min(31)));
    let slots = slots.collect::<Result<Vec<_>, _>>()?;
    PcrSelectionList::builder().with_selection(SHA256, &slots).build()
}

/// Any change to it gives every host another key.
fn template() -> Result<Public, Error> {
    let attributes = ObjectAttributes::builder()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        .with_no_da(true)
        .with_restricted(true)
        .with_sign_encrypt(true)
        .build()?;
    let parameters = PublicEccParameters::builder()
        .with_ecc_scheme(EccScheme::EcDsa(HashScheme::new(SHA256)))
        .with_curve(EccCurve::NistP256)
        .with_key_derivation_function_scheme(
            tss_esapi::structures::KeyDerivationFunctionScheme::Null,
        )
        .with_is_signing_key(true)
        .with_restricted(true)
        .build()?;
    Public::builder()
        .with_public_algorithm(PublicAlgorithm::Ecc)
        .with_name_hashing_algorithm(SHA256)
        .with_object_attributes(attributes)
        .with_ecc_parameters(parameters)
        .with_ecc_unique_identifier(EccPoint::default())
        .build()
}
