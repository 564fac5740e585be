//! What `rekindle patch kernel` and `rekindle patch service` refuse to build.

use std::fs;

use rekindle_e2e::lab;

use crate::{Fixture, kernel};

/// A file of our own compiles in a fraction of the time that one of the kernel's takes.
const ORIGINAL: &str =
    "int limit = 1;\nint get_limit(void);\nint get_limit(void) { return limit; }\n";

pub fn what_cannot_be_patched_is_refused(Fixture(lab): &Fixture) {
    let world = lab.world();
    let refuses = |original: &str, fixed: &str, reason: &str| {
        let trees = [("original", original), ("fixed", fixed)].map(|(name, text)| {
            fs::create_dir_all(world.path(name).join("kernel")).unwrap();
            fs::write(world.path(name).join("kernel/sys.c"), text).unwrap();
            world.path(name)
        });
        let build = lab.build_command(&world, "refused", kernel(), [&trees[0], &trees[1]]);
        build.run().refuses(1, &[reason]);
    };
    refuses(ORIGINAL, &ORIGINAL.replace("= 1", "= 2"), "limit changes its size or first value");
    let stub = ORIGINAL.replace("get_limit", "sys_ni_syscall");
    refuses(
        &stub,
        &stub.replace("return", "return 1 +"),
        "does not compile to what the kernel has",
    );
    let stub = "long sys_ni_syscall(void);\nlong sys_ni_syscall(void) { return -38; }\n";
    let faulting = r#"asm("1: nop; .pushsection __ex_table, \"a\"; .long 1b - ., 1b - ., 1; .popsection"); return"#;
    refuses(stub, &stub.replace("return", faulting), "an instruction that may fault");

    for (source, reason) in [
        ("void no_such_function(void) {}", "neither has nor imports no_such_function"),
        ("int ngx_pid; void ngx_http_time(void) {}", "must be static or extern"),
        ("void ngx_pid(void) {}", "not a function"),
        ("void cbrt_of(void); void ngx_http_time(void) { cbrt_of(); }", "imports cbrt_of"),
    ] {
        fs::write(world.path("fix.c"), source).unwrap();
        let build = world.rekindle("patch").args(["service", "fix.c", "--output", "refused"]);
        build.flag("--program", lab::nginx()).run().refuses(1, &[reason]);
    }
    assert!(!lab.path("refused").exists() && !world.path("refused").exists());
}

pub fn a_refusal_lists_the_symbols_to_choose_from(Fixture(lab): &Fixture) {
    let world = lab.world();
    let build = |program: &std::path::Path, source: &str| {
        fs::write(world.path("fix.c"), source).unwrap();
        let build = world.rekindle("patch").args(["service", "fix.c", "--output", "fix"]);
        build.flag("--program", program).run()
    };
    let libc = lab::c_library();
    let versioned =
        |name: &str| format!("int new(void) {{ return 0; }} asm(\".symver new, {name}\");");
    let built = build(&libc, &versioned("realpath@GLIBC_2.2.5")).exits(0);
    assert!(built.stdout.contains("replaces realpath@GLIBC_2.2.5 in"), "{built}");
    build(&libc, &versioned("realpath@GLIBC_9"))
        .refuses(1, &["realpath@GLIBC_2.2.5, realpath@GLIBC_2.3"]);
    build(&libc, "int sigvec(void) { return 0; }")
        .refuses(1, &["old programs", "sigvec@GLIBC_2.2.5"]);
    build(&lab::nginx(), "void *memcpy(void) { return 0; }").refuses(1, &["only imports memcpy"]);

    // Each call of the first goes to a copy that the compiler has made, and the second is inlined.
    let source =
        "static __attribute__((noinline)) int scale(int a, int b) { return a / b + a % b; }
                  int twice(int a) { return 2 * a; }
                  int main(int count, char **words) { return twice(scale(count, 7)); }";
    fs::write(world.path("main.c"), source).unwrap();
    world.command("gcc").args(["-O2", "-Wl,--build-id", "main.c", "-o", "main"]).ok();
    let program = world.path("main");
    build(&program, "int scale(void) { return 0; }").refuses(1, &["choose from scale.constprop.0"]);
    build(&program, "int twice(void) { return 0; }")
        .refuses(1, &["calls twice; replace its callers"]);
}
