//! The host's TPM 2.0, through `libtss2`.
//!
//! Each call has a connection of its own and starts no session, so a kill leaves nothing in the TPM.

mod index;
mod quote;

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use tss_esapi::constants::Tss2ResponseCodeKind as Code;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::{Context, Error, TctiNameConf};

pub(crate) use self::index::Index;
use crate::AnchorError;

const PASSWORD: Option<AuthSession> = Some(AuthSession::Password);

pub(crate) struct Device {
    name: String,
    tcti: TctiNameConf,
}

impl Device {
    pub(crate) fn new(name: &str) -> Result<Self, String> {
        let name = name.strip_prefix("device:").unwrap_or(name).to_owned();
        let tcti = if name.starts_with('/') { format!("device:{name}") } else { name.clone() };
        let tcti = tcti
            .parse()
            .ok()
            .filter(|tcti| name.starts_with('/') || !matches!(tcti, TctiNameConf::Device(_)));
        let tcti = tcti.ok_or_else(|| {
            format!("{name:?} names no TPM; write /dev/tpmrm0, or swtpm:host=HOST,port=PORT")
        })?;
        Ok(Self { name, tcti })
    }

    fn connect(&self) -> Result<Context, AnchorError> {
        let path = Path::new(&self.name);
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

    fn explain(&self, error: Error) -> AnchorError {
        match code(error) {
            Some(Code::Initialize) => self.unavailable("the firmware has not started it"),
            _ => self.unavailable(error),
        }
    }

    fn unavailable(&self, why: impl std::fmt::Display) -> AnchorError {
        AnchorError::Unavailable(format!("cannot use the TPM {}: {why}", self.name))
    }
}

fn code(error: Error) -> Option<Code> {
    match error {
        Error::Tss2Error(code) => code.kind(),
        Error::WrapperError(_) => None,
    }
}
