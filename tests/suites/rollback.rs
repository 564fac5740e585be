//! What keeps a host from going back, and how it goes forward: floors in a TPM, keys, staged updates.

#[path = "rollback/floors.rs"]
mod floors;
#[path = "rollback/host.rs"]
mod host;
#[path = "rollback/keys.rs"]
mod keys;
#[path = "rollback/signing.rs"]
mod signing;
#[path = "rollback/staging.rs"]
mod staging;
#[path = "rollback/tpm_faults.rs"]
mod tpm_faults;
