//! One NV index of a TPM 2.0 as the anchor of the floors.
//!
//! The index holds a digest, where a counter would match a forged file as well as the true one.
//! Whoever knows the owner's password can define it anew, so its attributes are checked at each
//! use, and it is read with its own password, which a new definition would lack.

use rekindle_format::Digest;
use tss_esapi::attributes::NvIndexAttributes;
use tss_esapi::constants::{NvIndexType, Tss2ResponseCodeKind as Code};
use tss_esapi::handles::{NvIndexHandle, NvIndexTpmHandle, ObjectHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::{NvAuth, Provision};
use tss_esapi::structures::{Auth, NvPublic};
use tss_esapi::{Context, Error};

use super::{Device, PASSWORD, code};
use crate::{Anchor, AnchorError};

const MAGIC: &[u8] = b"rkfloor1";
const SIZE: usize = MAGIC.len() + size_of::<Digest>();

pub(crate) struct Index {
    device: Device,
    index: NvIndexTpmHandle,
    password: Vec<u8>,
}

impl Index {
    pub(crate) fn new(device: &str, index: u32, secret: Option<String>) -> Result<Self, String> {
        Ok(Self {
            device: Device::new(device)?,
            index: NvIndexTpmHandle::new(index).map_err(|_| {
                format!("{index:#x} is no NV index; they run from 0x01000000 to 0x01ffffff")
            })?,
            password: secret.map_or(Vec::new(), |secret| Digest::of(secret.as_bytes()).0.into()),
        })
    }

    /// Only the index's own password writes it, and a wrong one does not lock the TPM.
    fn definition(&self, is_written: bool) -> tss_esapi::Result<NvPublic> {
        let attributes = NvIndexAttributes::builder()
            .with_nv_index_type(NvIndexType::Ordinary)
            .with_auth_write(true)
            .with_auth_read(true)
            .with_owner_read(true)
            .with_write_all(true)
            .with_no_da(true)
            .with_written(is_written)
            .build()?;
        NvPublic::builder()
            .with_nv_index(self.index)
            .with_index_name_algorithm(HashingAlgorithm::Sha256)
            .with_index_attributes(attributes)
            .with_data_area_size(SIZE)
            .build()
    }

    /// `None` if the index is not defined. Otherwise, it is defined as ours.
    fn open(&self, context: &mut Context) -> Result<Option<NvIndexHandle>, AnchorError> {
        let failed = |error| self.explain(error);
        let object = match context.tr_from_tpm_public(self.index.into()) {
            Err(error) if code(error) == Some(Code::Handle) => return Ok(None),
            found => found.map_err(failed)?,
        };
        let (found, _) = context.nv_read_public(object.into()).map_err(failed)?;
        if found != self.definition(found.attributes().written()).map_err(failed)? {
            return Err(self.foreign("is not defined as Rekindle defines it"));
        }
        let password = Auth::try_from(self.password.clone()).map_err(failed)?;
        context.tr_set_auth(object, password).map_err(failed)?;
        Ok(Some(object.into()))
    }

    fn explain(&self, error: Error) -> AnchorError {
        match code(error) {
            Some(Code::BadAuth | Code::AuthFail) => {
                self.foreign("does not take this host's secret, so one of the two was replaced")
            }
            Some(Code::NvSpace) => self.device.unavailable("it is full; free an NV index"),
            _ => self.device.explain(error),
        }
    }

    fn foreign(&self, what: &str) -> AnchorError {
        let index = u32::from(self.index);
        let advice = "name a free `index`, or delete this one, and run `rekindle floors adopt`";
        AnchorError::Foreign(format!("the TPM's index {index:#010x} {what}; {advice}"))
    }
}

impl Anchor for Index {
    fn read(&self) -> Result<Option<Digest>, AnchorError> {
        let mut context = self.device.connect()?;
        let Some(index) = self.open(&mut context)? else { return Ok(None) };
        let content = match context.execute_with_session(PASSWORD, |context| {
            context.nv_read(NvAuth::NvIndex(index), index, SIZE as u16, 0)
        }) {
            Err(error) if code(error) == Some(Code::NvUninitialized) => return Ok(None),
            content => content.map_err(|error| self.explain(error))?,
        };
        let digest = content.strip_prefix(MAGIC).and_then(|digest| digest.try_into().ok());
        Ok(Some(Digest(digest.ok_or_else(|| self.foreign("holds something else"))?)))
    }

    fn write(&self, digest: Digest) -> Result<(), AnchorError> {
        let mut context = self.device.connect()?;
        let index = self.open(&mut context)?.ok_or_else(|| self.foreign("has been deleted"))?;
        let written = context.execute_with_session(PASSWORD, |context| {
            let content = [MAGIC, &digest.0].concat().try_into()?;
            context.nv_write(NvAuth::NvIndex(index), index, content, 0)
        });
        written.map_err(|error| self.explain(error))
    }

    fn prepare(&self, owner_password: &[u8]) -> Result<(), AnchorError> {
        let mut context = self.device.connect()?;
        if self.open(&mut context)?.is_some() {
            return Ok(());
        }
        let owner = Auth::try_from(owner_password)
            .map_err(|_| self.device.unavailable("the owner's password is longer than 64 bytes"))?;
        let defined = context.execute_with_session(PASSWORD, |context| {
            context.tr_set_auth(ObjectHandle::Owner, owner)?;
            let password = Auth::try_from(self.password.clone())?;
            context.nv_define_space(Provision::Owner, Some(password), self.definition(false)?)
        });
        defined.map(drop).map_err(|error| match code(error) {
            Some(Code::BadAuth | Code::AuthFail) => {
                self.device.unavailable("it wants its owner's password; give --owner-password-file")
            }
            _ => self.explain(error),
        })
    }
}
