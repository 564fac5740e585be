//! One NV index of a TPM 2.0 as the anchor of the floors.
//!
//! The index holds a digest, where a counter would match a forged file as well as the true one.
//! Whoever knows the owner's password can define it anew, so its attributes are checked at each
//! use, and it is read with its own password, which a new definition would lack.
//!
//! Each call has a connection of its own and starts no session, so a kill leaves nothing in the TPM.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rekindle_format::Digest;
use tss_esapi::attributes::NvIndexAttributes;
use tss_esapi::constants::{NvIndexType, Tss2ResponseCodeKind as Code};
use tss_esapi::handles::{NvIndexHandle, NvIndexTpmHandle, ObjectHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::{NvAuth, Provision};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{Auth, NvPublic};
use tss_esapi::{Context, Error, TctiNameConf};

use crate::{Anchor, AnchorError, TpmSettings};

const MAGIC: &[u8] = b"rkfloor1";
const SIZE: usize = MAGIC.len() + size_of::<Digest>();
const PASSWORD: Option<AuthSession> = Some(AuthSession::Password);

pub(crate) struct Tpm {
    device: String,
    tcti: TctiNameConf,
    index: NvIndexTpmHandle,
    password: Vec<u8>,
}

impl Tpm {
    pub(crate) fn new(TpmSettings { device, index, secret }: TpmSettings) -> Result<Self, String> {
        let device = device.strip_prefix("device:").unwrap_or(&device).to_owned();
        let tcti =
            if device.starts_with('/') { format!("device:{device}") } else { device.clone() };
        let tcti = tcti
            .parse()
            .ok()
            .filter(|tcti| device.starts_with('/') || !matches!(tcti, TctiNameConf::Device(_)));
        Ok(Self {
            tcti: tcti.ok_or_else(|| {
                format!("{device:?} names no TPM; write /dev/tpmrm0, or swtpm:host=HOST,port=PORT")
            })?,
            index: NvIndexTpmHandle::new(index).map_err(|_| {
                format!("{index:#x} is no NV index; they run from 0x01000000 to 0x01ffffff")
            })?,
            password: secret.map_or(Vec::new(), |secret| Digest::of(secret.as_bytes()).0.into()),
            device,
        })
    }

    fn connect(&self) -> Result<Context, AnchorError> {
        let path = Path::new(&self.device);
        if path.is_absolute() {
            // The library would not say why it failed, and would write its commands into any file.
            if !path.metadata().map_err(|why| self.unavailable(why))?.file_type().is_char_device() {
                return Err(self.unavailable("it is not a character device"));
            }
            File::options()
                .read(true)
                .write(true)
                .open(path)
                .map_err(|why| self.unavailable(why))?;
        }
        Context::new(self.tcti.clone()).map_err(|_| self.unavailable("nothing answers there"))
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
            Some(Code::NvSpace) => self.unavailable("it is full; free an NV index"),
            Some(Code::Initialize) => self.unavailable("the firmware has not started it"),
            _ => self.unavailable(error),
        }
    }

    fn unavailable(&self, why: impl std::fmt::Display) -> AnchorError {
        AnchorError::Unavailable(format!("cannot use the TPM {}: {why}", self.device))
    }

    fn foreign(&self, what: &str) -> AnchorError {
        let index = u32::from(self.index);
        let advice = "name a free `index`, or delete this one, and run `rekindle floors adopt`";
        AnchorError::Foreign(format!("the TPM's index {index:#010x} {what}; {advice}"))
    }
}

impl Anchor for Tpm {
    fn read(&self) -> Result<Option<Digest>, AnchorError> {
        let mut context = self.connect()?;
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
        let mut context = self.connect()?;
        let index = self.open(&mut context)?.ok_or_else(|| self.foreign("has been deleted"))?;
        let written = context.execute_with_session(PASSWORD, |context| {
            let content = [MAGIC, &digest.0].concat().try_into()?;
            context.nv_write(NvAuth::NvIndex(index), index, content, 0)
        });
        written.map_err(|error| self.explain(error))
    }

    fn prepare(&self, owner_password: &[u8]) -> Result<(), AnchorError> {
        let mut context = self.connect()?;
        if self.open(&mut context)?.is_some() {
            return Ok(());
        }
        let owner = Auth::try_from(owner_password)
            .map_err(|_| self.unavailable("the owner's password is longer than 64 bytes"))?;
        let defined = context.execute_with_session(PASSWORD, |context| {
            context.tr_set_auth(ObjectHandle::Owner, owner)?;
            let password = Auth::try_from(self.password.clone())?;
            context.nv_define_space(Provision::Owner, Some(password), self.definition(false)?)
        });
        defined.map(drop).map_err(|error| match code(error) {
            Some(Code::BadAuth | Code::AuthFail) => {
                self.unavailable("it wants its owner's password; give --owner-password-file")
            }
            _ => self.explain(error),
        })
    }
}

fn code(error: Error) -> Option<Code> {
    match error {
        Error::Tss2Error(code) => code.kind(),
        Error::WrapperError(_) => None,
    }
}
