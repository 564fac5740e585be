//! Live patches, and a shuffled kernel.

use clap::Args;
use rekindle_format::ImageRef;
use serde_json::{Value, json};

#[derive(Args)]
#[command(next_help_heading = "Hardening")]
pub struct Hardening {
    /// Let the guest be patched while it runs; see `rekindle patch`
    #[arg(long)]
    patching: bool,
    /// A live patch for the guest to get at boot, which turns patching on; may be repeated
    #[arg(long = "patch", value_name = "NAME")]
    patches: Vec<ImageRef>,
    /// Load the kernel's functions in a random order
    #[arg(long)]
    shuffle: bool,
}

impl Hardening {
    pub fn is_asked_for(&self) -> bool {
        self.patching || self.shuffle || !self.patches.is_empty()
    }

    /// Adds to the monitor's configuration.
    pub fn configure(&self, mut config: Value) -> Value {
        if self.patching || !self.patches.is_empty() {
            let names = self.patches.iter().map(|name| json!({ "name": name }));
            config["patching"] = json!({ "at_boot": Vec::from_iter(names) });
        }
        config["machine-config"]["shuffle_functions"] = self.shuffle.into();
        config
    }
}
