//! Live patches on Debian's stock kernel and its nginx, and in brief on the default kernel.
//!
//! `REKINDLE_ROUNDS` sets how often a kernel patch is applied and reverted. With `REKINDLE_LINUX=12`
//! the kernel is 6.12.

#[path = "patch/builder.rs"]
mod builder;
#[path = "patch/kernel.rs"]
mod kernel;
#[path = "patch/service.rs"]
mod service;
#[path = "patch/small.rs"]
mod small;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::lab::{self, Kernel, Lab};
use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, World, cases, guest, project_root};
use rekindle_patch::{MAGIC, Patch};

pub struct Fixture(Lab);

/// Of the patches that move from one to the next.
const VERSIONS: usize = 6;

fn kernel() -> Kernel {
    if lab::setting("REKINDLE_LINUX", 1) == 12 { Kernel::Debian6_12 } else { Kernel::Debian6_1 }
}

fn own(name: &str) -> PathBuf {
    project_root().join("tests/suites/patch").join(name)
}

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Lab(folder))
    }

    fn prepare(&self) {
        self.0.publish_nginx_fix(&lab::nginx());
        if ON_SMALL.iter().any(|(name, _)| suite::includes(name)) {
            self.prepare_small();
        }
        if ON_DEBIAN.iter().any(|(name, _)| suite::includes(name)) {
            self.prepare_debian();
        }
    }
}

impl Fixture {
    /// Even versions answer differently, and the one after the last cannot be applied.
    fn prepare_small(&self) {
        let lab = &self.0;
        lab.make_web_guest("small", Kernel::Small, &[]);
        lab.publish_libc_fixes();
        lab.publish_fixes(Kernel::Small, &[("small-fix", lab::FUNCTION)]);
        let next = |version: usize, old: [u8; 4], new: [u8; 4]| {
            move |patch: &mut Patch| {
                let at = patch.code.array_windows().position(|it| *it == old).unwrap();
                patch.code[at..at + 4].copy_from_slice([&new, &old][version % 2]);
                patch.code.extend(vec![0xcc; version]);
            }
        };
        let [once, twice] = [100_000, 200_000].map(u32::to_le_bytes);
        for version in 1..=VERSIONS {
            lab.publish_variant("web-fix", "nginx-fix", next(version, *b" FIX", *b" FX2"));
            if version > 1 {
                lab.publish_variant("small-fix", "small-fix", next(version, once, twice));
            }
        }
        lab.publish_variant("web-fix", "nginx-fix", |it| it.sites[0].symbol += 5);
    }

    fn prepare_debian(&self) {
        let lab = &self.0;
        let publisher = lab.world();
        fs::copy(own("undo.c"), lab.path("undo.c")).unwrap();
        fs::write(lab.path("Kbuild"), "obj-m := undo.o\n").unwrap();
        let make = Cmd::new("make").flag("-C", kernel().file("headers")).limit(guest::LIMIT);
        make.arg(format!("M={}", lab.0.display()))
            .args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .ok();
        lab.make_web_guest("debian", kernel(), &[lab.path("undo.ko")]);

        let fixes =
            [("function", lab::FUNCTION), ("inlined", lab::INLINED), ("data", lab::NEW_DATA)];
        let reports = lab.publish_fixes(kernel(), &fixes);
        assert_eq!(reports[1]["functions"], serde_json::json!(["set_one_prio"]));
        assert!(reports[0]["data_bytes"] == 0 && reports[2]["data_bytes"] != 0, "{reports:?}");

        type Change = fn(&mut Patch);
        let variants: [(&str, &str, Change); 6] = [
            ("rival", "function", |it| it.code.push(0xcc)),
            ("other-build", "inlined", |it| it.build_id[0] ^= 1),
            ("huge", "inlined", |it| it.code.resize(Patch::MAX_CODE_BYTES + 1, 0xcc)),
            ("stray", "inlined", |it| it.sites[0].symbol += 1 << 29),
            ("other-nginx", "nginx-fix", |it| it.build_id[0] ^= 1),
            ("misplaced", "nginx-fix", |it| it.sites[0].symbol += 5),
        ];
        for (name, original, change) in variants {
            lab.publish_variant(name, original, change);
        }
        fs::write(lab.path("torn"), [&MAGIC[..], b"\x01\0{"].concat()).unwrap();
        publisher.publish(lab.path("torn"), "torn");
        publisher.publish(lab.path("Kbuild"), "disk");
        World { repo: lab.path("repo"), ..World::new() }.publish(lab.path("inlined"), "stranger");
    }
}

const ON_DEBIAN: &[Case<Fixture>] = cases![
    kernel::each_kind_comes_and_goes_under_load,
    service::nginx_is_patched_under_load,
    kernel::a_tpm_measures_each_patch_that_the_policy_allows,
];

const ON_SMALL: &[Case<Fixture>] = cases![
    small::the_kernel_and_nginx_are_patched_and_reverted,
    small::one_command_patches_all_vms_that_it_fits,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    builder::what_cannot_be_patched_is_refused,
    builder::a_refusal_lists_the_symbols_to_choose_from,
    service::threads_forks_and_libraries_are_patched,
];

fn main() -> ExitCode {
    suite::run(&[ON_DEBIAN, ON_SMALL].concat(), WITHOUT_KVM)
}
