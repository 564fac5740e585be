//! Compares two builds, item by item. So a change to an inlined function shows in its callers.

use std::collections::BTreeSet;

use super::unit::{Item, Key, Kind, Unit, stem};
use super::{Error, fail};

#[derive(Default)]
pub struct Changes {
    /// The functions whose entries get a jump.
    pub replaced: Vec<Key>,
    /// What is new, and what has changed but cannot be reached by a jump. Its users carry a copy.
    pub carried: BTreeSet<Key>,
    pub warnings: Vec<String>,
}

/// The compiler's own parts and variants of a function follow no calling convention.
fn is_private(item: &Item) -> bool {
    item.kind == Kind::Constant || item.kind == Kind::Function && item.symbol.contains('.')
}

fn is_for_boot(item: &Item) -> bool {
    [".init", ".exit"].iter().any(|prefix| item.section.starts_with(prefix))
}

pub fn between(Unit(original): &Unit, Unit(fixed): &Unit) -> Result<Changes, Error> {
    let differs = |key, new: &Item| {
        original
            .get(key)
            .is_none_or(|old| old.bytes != new.bytes || old.references != new.references)
    };
    let mut changed: BTreeSet<_> =
        fixed.iter().filter(|(key, item)| differs(*key, item)).map(|(key, _)| key).collect();
    let is_carried = |key: &Key| is_private(&fixed[key]) || !original.contains_key(key);
    loop {
        let uses_changed = |item: &Item| {
            item.references.iter().any(|it| changed.contains(&it.to) && is_carried(&it.to))
        };
        let users = fixed.iter().filter(|(key, item)| !changed.contains(key) && uses_changed(item));
        match Vec::from_iter(users.map(|(key, _)| key)) {
            users if users.is_empty() => break,
            users => changed.extend(users),
        }
    }

    let mut changes = Changes::default();
    for key in changed {
        let item = &fixed[key];
        let name = &key.name;
        let is_former_self = |(key, old): (&Key, &Item)| {
            old.is_writable && !fixed.contains_key(key) && stem(&old.symbol) == stem(&item.symbol)
        };
        match item.kind {
            _ if is_for_boot(item) => {
                changes.warnings.push(format!("{name} is used only at boot, and is left out"));
            }
            // Records of debugging messages, which hold their lines' numbers.
            Kind::Variable if item.symbol.starts_with("__UNIQUE_ID") => {}
            Kind::Variable
                if !original.contains_key(key) && original.iter().any(is_former_self) =>
            {
                fail!(
                    "the variable {name} has moved, and would lose its value; rename it if it may"
                );
            }
            _ if is_carried(key) => _ = changes.carried.insert(key.clone()),
            Kind::Function => changes.replaced.push(key.clone()),
            _ => fail!("the variable {name} changes its size or first value; that takes an update"),
        }
    }
    if changes.replaced.is_empty() {
        fail!("the fix changes no function that still runs");
    }
    Ok(changes)
}
