//! Builds the recovery VM, which the monitor carries inside itself, and has the monitor linked statically.
//!
//! The former takes a cargo run of its own: the unikernel has its own profile and flags, and its
//! dependencies must not get the `std` features that the monitor's have.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const MAX_BYTES: u64 = 256 << 10;
const SOURCES: [&str; 3] = ["recovery-vm", "images/boot", "Cargo.lock"];

fn main() {
    let project = Path::new("../..");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", project.join(source).display());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    link_statically(&out);
    order_functions();
    // One folder for all the ways in which the monitor is built under a profile.
    let target_dir = out.ancestors().nth(3).unwrap_or(&out).join("unikernel");
    let address = format!("-Clink-arg=-Wl,-Ttext-segment={:#x}", rekindle_handover::PROGRAM);
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(project);
    cargo.args(["rustc", "--locked", "--package", "rekindle-recovery", "--profile", "unikernel"]);
    cargo.args(["--target", TARGET, "--target-dir"]).arg(&target_dir);
    cargo.args([
        "--",
        "--cfg",
        "unikernel",
        "-Clink-arg=-nostdlib",
        "-Clink-arg=-static",
        &address,
    ]);
    // GNU ld comes with the C compiler, and takes that address under every Rust version.
    cargo.arg("-Clinker-features=-lld");
    // The user's flags, such as a CPU's features or a sanitizer, are not for this machine.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Crelocation-model=static");
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("RUSTC_WRAPPER");
    let status = cargo.status().expect("cannot run cargo");
    assert!(status.success(), "cannot build the recovery VM");

    let built = target_dir.join(TARGET).join("unikernel/recovery-vm");
    let size = fs::copy(built, out.join("recovery-vm")).expect("cannot copy the recovery VM");
    assert!(size <= MAX_BYTES, "the recovery VM has {size} bytes, and may have {MAX_BYTES}");
}

fn order_functions() {
    let script = fs::canonicalize("start-up.ld").expect("the linker script is missing");
    println!("cargo::rerun-if-changed=start-up.ld");
    println!("cargo::rustc-link-arg-bins=-T{}", script.display());
}

/// A jail has no libraries. `+crt-static` would hold for all of a cargo run, so this gives the linker
/// scripts that lead from the shared libraries that rustc names to their archives.
fn link_statically(out: &Path) {
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if features.contains("crt-static") || env::var("TARGET").is_ok_and(|target| target != TARGET) {
        return;
    }
    let own = ["dl", "m", "pthread", "rt", "util"].map(|name| (name, format!("lib{name}.a")));
    let grouped = [("c", "libc.a libgcc.a libgcc_eh.a".into()), ("gcc_s", "libgcc_eh.a".into())];
    for (name, archives) in own.into_iter().chain(grouped) {
        let script = out.join(format!("lib{name}.so"));
        fs::write(script, format!("GROUP({archives})")).expect("cannot write a linker script");
    }
    println!("cargo::rustc-link-arg-bins=-static-pie");
    println!("cargo::rustc-link-arg-bins=-L{}", out.display());
}
