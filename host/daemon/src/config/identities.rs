//! Reads the age identities that a command or the configuration names.

use std::path::PathBuf;

use rekindle_crypto::Identities;
use rekindle_disk::config::text_file;
use rekindle_disk::protocol::Refusal;

pub fn read_identities(paths: &[PathBuf]) -> Result<Identities, Refusal> {
    let mut identities = Identities::default();
    for path in paths {
        if path.to_string_lossy().to_ascii_uppercase().contains("AGE-SECRET-KEY-") {
            let why = "a secret key was given in place of a path; name the file that holds it";
            return Err(Refusal::failed(why));
        }
        text_file::read(path)
            .and_then(|text| identities.add(&text))
            .map_err(|why| Refusal::failed(format!("cannot use the identity {path:?}: {why}")))?;
    }
    Ok(identities)
}
