//! Landlock's rules, as far as the kernel has them.
//!
//! A client may name any path at any time, so by default the process keeps the right to read and
//! write files. It loses those that it never needs, and its other threads lose them all.

use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
};

use crate::error::{Context, Error, ensure};

const VERSION: ABI = ABI::V6;
const NEVER_NEEDED: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    Execute | MakeBlock | MakeChar | MakeDir | MakeFifo | MakeSym | Refer | RemoveDir
});
const DEVICES: [&str; 3] = ["/dev/kvm", "/dev/net/tun", "/dev/userfaultfd"];
const REFUSED: &str = "the kernel refuses";

pub fn restrict_process(paths: &[PathBuf]) -> Result<(), Error> {
    let all = AccessFs::from_all(VERSION);
    let mut rules = Ruleset::default()
        .handle_access(if paths.is_empty() { NEVER_NEEDED } else { all })
        .and_then(|rules| rules.handle_access(AccessNet::from_all(VERSION)))
        .and_then(|rules| rules.scope(Scope::Signal))
        .and_then(Ruleset::create)
        .context(REFUSED)?;
    let devices = DEVICES.iter().map(Path::new).filter(|path| !paths.is_empty() && path.exists());
    for path in paths.iter().map(PathBuf::as_path).chain(devices) {
        let rights = if path.is_dir() { all } else { AccessFs::from_file(VERSION) };
        let place = PathFd::new(path).context("--allow-path")?;
        rules =
            rules.add_rule(PathBeneath::new(&place, rights & !NEVER_NEEDED)).context(REFUSED)?;
        // On some network file systems, a rule holds only while its descriptor is open.
        std::mem::forget(place);
    }
    let is_enforced = rules.restrict_self().context(REFUSED)?.ruleset != RulesetStatus::NotEnforced;
    ensure!(is_enforced || paths.is_empty(), "--allow-path needs it, and this kernel lacks it");
    Ok(())
}

/// The thread keeps the descriptors that are open, and can open nothing more.
pub fn restrict_thread() -> Result<(), Error> {
    let rules = Ruleset::default().handle_access(AccessFs::from_all(VERSION));
    rules
        .and_then(Ruleset::create)
        .and_then(|rules| rules.restrict_self())
        .map(drop)
        .context(REFUSED)
}
