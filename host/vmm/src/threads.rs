//! Starts the monitor's threads, so that what must hold for each of them has one place.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::error::{Context, Error};

#[derive(Clone, Copy)]
pub enum Role {
    Api,
    Console,
    Recovery,
    Staging,
    Vcpu(u8),
}

pub fn spawn(role: Role, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let name = match role {
        Role::Api => "api".to_owned(),
        Role::Console => "console".to_owned(),
        Role::Recovery => "recovery".to_owned(),
        Role::Staging => "staging".to_owned(),
        // Firecracker's clients find the vCPU threads by this name.
        Role::Vcpu(index) => format!("fc_vcpu {index}"),
    };
    let failure = format!("cannot start the thread '{name}'");
    thread::Builder::new().name(name).spawn(work).context(failure)
}

/// A VM that has lost a thread would hang, so a panic ends the process in every build profile.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// No thread survives a panic, so none can meet a poisoned lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
