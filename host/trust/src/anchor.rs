//! The one digest that a host keeps outside its state folder.

use rekindle_format::Digest;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AnchorError {
    /// It cannot be asked, or cannot do what was asked.
    #[error("{0}")]
    Unavailable(String),
    /// It answers, but its place for the digest is not the one that was set up.
    #[error("{0}")]
    Foreign(String),
}

/// Each call may block.
pub trait Anchor: Send + Sync {
    /// `None` if no digest has been written.
    fn read(&self) -> Result<Option<Digest>, AnchorError>;

    /// All or nothing. After an error, it may have been either.
    fn write(&self, digest: Digest) -> Result<(), AnchorError>;

    /// Makes a place for the digest, unless there is one.
    fn prepare(&self, owner_password: &[u8]) -> Result<(), AnchorError>;
}

pub struct TpmSettings {
    /// A device's path, or a TCTI such as `swtpm:port=2321`.
    pub device: String,
    pub index: u32,
    /// What the index's password is derived from.
    pub secret: Option<String>,
}

/// Does not touch the TPM yet.
pub fn open_tpm(settings: TpmSettings) -> Result<Box<dyn Anchor>, String> {
    #[cfg(feature = "tpm")]
    return Ok(Box::new(crate::tpm::Index::new(settings)?));
    #[cfg(not(feature = "tpm"))]
    Err(not_built_in(&settings.device))
}

#[cfg(not(feature = "tpm"))]
pub(crate) fn not_built_in(device: &str) -> String {
    format!("cannot use the TPM {device}: this rekindle was built without `--features tpm`")
}

#[cfg(all(test, not(feature = "tpm")))]
mod tests {
    #[test]
    fn a_build_without_the_feature_refuses_a_tpm() {
        let settings = super::TpmSettings { device: "/nowhere".to_owned(), index: 1, secret: None };
        assert!(super::open_tpm(settings).err().unwrap().contains("--features tpm"));
    }
}
