//! Refuses to publish in the clear what was, or is likely to be, meant as a secret.

use rekindle_format::Manifest;
use rekindle_repo::Tombstone;

use crate::{BuildError, PublishOptions};

/// `secret` names the source, if it is one that holds what a guest has made.
pub fn check_source(options: &PublishOptions, secret: Option<&str>) -> Result<(), BuildError> {
    let why = match (options.recipients.is_empty(), secret) {
        (true, Some(what)) if !options.plaintext => &format!(
            "{what} holds its guest's secrets; add --encrypt-to RECIPIENT, or --plaintext to let \
             whoever can read the repository have them"
        ),
        (false, _) if options.boot.witness.is_some() => {
            "a verifier cannot read an encrypted release; leave out --attestable or --encrypt-to"
        }
        _ => return Ok(()),
    };
    Err(BuildError::bad_source(&options.source, why))
}

/// `newest` is the name's newest release.
pub(super) fn check_history(
    options: &PublishOptions,
    newest: Option<&Manifest>,
    deleted: &Tombstone,
) -> Result<(), BuildError> {
    let was_encrypted = newest.is_some_and(|newest| newest.sealed.is_some())
        || deleted.encrypted && newest.is_none_or(|newest| newest.version < deleted.version);
    match was_encrypted && options.recipients.is_empty() && !options.plaintext {
        true => Err(BuildError::WasEncrypted(options.name.clone())),
        false => Ok(()),
    }
}
