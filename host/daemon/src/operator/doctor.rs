//! Finds out, by trying, what a host's configuration and state folder lack.

use std::io;
use std::path::Path;
use std::time::Duration;

use rekindle_disk::Storage;
use rekindle_disk::config::ByteSize;
use rekindle_disk::os::{HostFile, Memory};
use rekindle_disk::page_pool::{self, PagePool};
use rekindle_disk::repairer::FetchFailure;
use rekindle_format::layout;
use rekindle_trust::date;

use crate::admission::{OriginClient, Tenants};
use crate::state::State;
use crate::{Config, now};

const ORIGIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What was looked at; and what was found, or what is wrong and what to do about it.
pub type Finding = (String, Result<String, String>);

pub fn examine(config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut note = |subject: &str, outcome| findings.push((subject.to_owned(), outcome));
    match State::open(config) {
        Ok(state) => {
            note("state folder", try_files(&config.state_dir()));
            note("version floors", try_floors(&state, config));
            note("space", space(&state));
        }
        Err(refusal) => note("state folder", Err(refusal.message)),
    }
    note("pool", Ok(pool(config)));
    match Tenants::new(config, &Tenants::default()) {
        Ok(tenants) => {
            let domains = tenants.domains().count();
            note(
                "trust",
                Ok(format!("{domains} trust domain{}", if domains == 1 { "" } else { "s" })),
            );
            let warn_until = now().saturating_add(config.expiry_warning().as_secs());
            for key in tenants.key_status(warn_until).iter().filter(|key| key.expiring) {
                let when = key.expires.map(date).unwrap_or_default();
                let why = format!("its expiry is {when}; rotate it, and take it out of `trust`");
                note(&format!("key {:.16}", key.key), Err(why));
            }
            for client in
                tenants.all().iter().flat_map(|tenant| tenant.origins(&[]).unwrap_or_default())
            {
                note(&format!("origin {}", client.origin), try_origin(&client));
            }
        }
        Err(refusal) => note("trust", Err(refusal.message)),
    }
    findings
}

fn try_files(folder: &Path) -> Result<String, String> {
    let is_sparse = || {
        let file = HostFile::new(tempfile::tempfile_in(folder)?);
        file.write(&[1; 1 << 16], 1 << 24)?;
        file.zero(1 << 24, 1 << 16)?;
        io::Result::Ok(file.allocated()? < 1 << 16)
    };
    match is_sparse() {
        Ok(true) => Ok(format!("{} is writable, and has sparse files", folder.display())),
        Ok(false) => Err(format!("{folder:?} has no sparse files; move it to ext4, XFS or Btrfs")),
        Err(why) => {
            Err(format!("{folder:?} takes no files ({}); free it, or choose another", why.kind()))
        }
    }
}

fn try_floors(state: &State, config: &Config) -> Result<String, String> {
    match state.floors.confirm() {
        Ok(true) => Ok(match &config.tpm {
            Some(tpm) => {
                format!("the TPM {} vouches for them, in index {:#010x}", tpm.device, tpm.index)
            }
            None => {
                "kept in files and in no TPM, so whoever can write the state folder can lower them"
                    .to_owned()
            }
        }),
        Ok(false) => Err("they cannot be written; make the state folder writable".to_owned()),
        Err(why) => Err(why.to_string()),
    }
}

fn space(state: &State) -> Result<String, String> {
    let cache = state.cache_status();
    if cache.room_bytes == 0 {
        return Err("none is left but what is kept free; free some, or lower keep_free".to_owned());
    }
    Ok(format!("{} used, {} of room", ByteSize(cache.used_bytes), ByteSize(cache.room_bytes)))
}

/// Guests run without it, so what is lacking is only a remark.
fn pool(config: &Config) -> String {
    const NO_POOL: &str = "each read is hashed, and each clone copies the memory that it touches";
    let pool = PagePool::new(config.pool_limit.map(|limit| limit.0), Memory::measure);
    let limit = ByteSize(pool.status().limit_bytes);
    match (page_pool::try_sealing(), page_pool::try_minor_faults()) {
        _ if !pool.is_enabled() => format!("pool_limit is 0, so {NO_POOL}"),
        (Err(why), _) => format!("memory cannot be sealed ({why}), so {NO_POOL}; use Linux 5.14"),
        (_, Err(why)) => format!(
            "up to {limit} for drives; userfaultfd has no minor faults ({why}), so each clone \
             copies the memory that it touches; use Linux 5.14"
        ),
        _ => format!("up to {limit} of verified blocks, for drives and clones"),
    }
}

/// Asks for a file that no repository has, to see whether the origin says so.
fn try_origin(client: &OriginClient) -> Result<String, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|why| why.to_string())?;
    let path = layout::release(&"rekindle-doctor".parse().expect("the name is valid"), 0);
    let outcome = runtime
        .block_on(async { tokio::time::timeout(ORIGIN_TIMEOUT, client.read_signed(&path)).await });
    runtime.shutdown_background();
    match outcome {
        Ok(Ok(_)) => Ok("answers".to_owned()),
        Ok(Err(FetchFailure::Refused { reason })) if reason.contains("not found") => {
            Ok("answers".to_owned())
        }
        Ok(Err(FetchFailure::Unreachable { reason, .. } | FetchFailure::Refused { reason })) => {
            Err(reason)
        }
        Err(_) => Err(format!(
            "no answer in {ORIGIN_TIMEOUT:?}; check the address and the proxy variables"
        )),
    }
}
