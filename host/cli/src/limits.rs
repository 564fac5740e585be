//! This process's limits.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit is too low for hundreds of clients, or for a guest's connections and files.
pub fn allow_many_files() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
