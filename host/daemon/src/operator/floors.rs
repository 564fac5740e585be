//! What an operator does to the floors. It goes straight to the state folder and the TPM, because
//! no daemon starts while the floors are in doubt.

use std::collections::BTreeMap;

use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageName;
use rekindle_trust::Reset;
use serde::Serialize;

use crate::admission::Tenants;
use crate::state::{State, floors_refusal};
use crate::{Config, now};

#[derive(Serialize)]
pub struct Listing {
    /// The configuration names a TPM.
    pub tpm: bool,
    /// Why these floors are not in force; they are then what [`adopt`] would accept.
    pub problem: Option<Refusal>,
    /// By `DOMAIN/NAME`.
    pub versions: BTreeMap<String, u64>,
    /// By `DOMAIN/NAME:CHANNEL`.
    pub sequences: BTreeMap<String, u64>,
    pub resets: Vec<Reset>,
}

pub fn list(config: &Config) -> Result<Listing, Refusal> {
    let floors = State::open(config)?.floors;
    let (table, problem) = floors.inspect();
    Ok(Listing {
        tpm: floors.has_tpm(),
        problem: problem.map(floors_refusal),
        versions: table.versions,
        sequences: table.sequences,
        resets: table.resets,
    })
}

/// False if the floors were in order.
pub fn adopt(config: &Config, force: bool, owner_password: &[u8]) -> Result<bool, Refusal> {
    let keeper = if config.tpm.is_some() { "with" } else { "without" };
    let forced = if force { ", by force" } else { "" };
    let record = record(format!("adopted the floors {keeper} a TPM{forced}"));
    State::open(config)?.floors.adopt(force, owner_password, record).map_err(floors_refusal)
}

/// Returns the floor before.
pub fn reset(
    config: &Config,
    domain: Option<&str>,
    name: &ImageName,
    version: u64,
    reason: &str,
) -> Result<u64, Refusal> {
    let (tenant, _) = Tenants::new(config, &Tenants::default())?.find(domain)?;
    let domains = &tenant.policy.domains;
    if !domains.iter().any(|domain| domain.covers(name)) {
        return Err(Refusal::failed(format!("no trusted key may sign {name}; add one first")));
    }
    let place = tenant.name.as_ref().map(|domain| format!(" in {domain}")).unwrap_or_default();
    let describe = |before| {
        record(format!("set the floor of {name}{place} from {before} to {version}: {reason:.200}"))
    };
    State::open(config)?.floors.reset(domains, name, version, describe).map_err(floors_refusal)
}

fn record(what: String) -> Reset {
    Reset { time: now(), uid: rustix::process::getuid().as_raw(), what }
}
