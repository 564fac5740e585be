//! libFuzzer, on the target that `FUZZ_TARGET` names. Seeds are first written to `FUZZ_SEEDS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use rekindle_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

fn write_seeds() {
    let Some(folder) = env::var_os("FUZZ_SEEDS") else { return };
    for (number, seed) in TARGET.seeds().iter().enumerate() {
        fs::write(Path::new(&folder).join(format!("seed-{number}")), seed)
            .expect("FUZZ_SEEDS names a writable folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |data: &[u8]| {
    TARGET.run(data);
});
