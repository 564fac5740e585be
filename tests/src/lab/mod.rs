//! Guests that live in their initrd, with the module, and patches for them.

mod vm;

use std::fs;
use std::path::{Path, PathBuf};

use rekindle_patch::Patch;
use serde_json::Value;
pub use vm::Guest;

use crate::{Cmd, Process, World, binary, guest, project_root};

/// Changes to `kernel/sys.c`, as `sed` scripts. `probe.c` tells each of the first three.
pub const FUNCTION: &str = "/^SYSCALL_DEFINE0(getppid)/,/^}/s/return pid;/return pid + 100000;/";
pub const INLINED: &str =
    "/^static bool set_one_prio_perm/,/^}/s/^{/{ if (task_nice(p) == 1) return false;/";
pub const NEW_DATA: &str = r#"/^SYSCALL_DEFINE1(umask/,/^}/{
    s/^SYSCALL/static atomic64_t calls; static volatile int step = 1;\n&/
    s/^{/{ WARN_ON(mask == 0123); pr_info_once("a patch sees %d\\n", overflowuid);/
    s/return mask;/return mask | atomic64_add_return(step, \&calls) << 9;/}"#;
/// [`FUNCTION`], with 4 KB of code.
pub const LARGE: &str = r#"/^SYSCALL_DEFINE0(getppid)/,/^}/s/return pid;/asm volatile("jmp 1f; .fill 4096, 1, 0x90; 1:"); return pid + 100000;/"#;

const NGINX_CONFIG: &str = "user root; worker_processes 2; pid /nginx.pid; events {}
http { access_log off; server { listen 127.0.0.1:80 reuseport; root /srv; } }\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    Debian6_1,
    Debian6_12,
    Small,
}

impl Kernel {
    /// `what` is `vmlinux`, `headers`, `module` or `source`.
    pub fn file(self, what: &str) -> PathBuf {
        guest::file(&match self {
            Self::Debian6_1 => what.to_owned(),
            Self::Debian6_12 => format!("{what}-6.12"),
            Self::Small => format!("small-{what}"),
        })
    }
}

/// A publisher's folder, which guests only read.
pub struct Lab(pub PathBuf);

/// A number from the environment, for runs that are too long to be the default.
pub fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn own(name: &str) -> PathBuf {
    project_root().join("tests/src/lab").join(name)
}

pub fn nginx() -> PathBuf {
    project_root().join("target/tools/nginx/usr/sbin/nginx")
}

pub fn build_probe(output: &Path) {
    Cmd::new("gcc").args(["-O2", "-static", "-s"]).arg(own("probe.c")).flag("-o", output).ok();
}

/// This machine's, which guests with `libc-user` or nginx get.
pub fn c_library() -> PathBuf {
    Cmd::new("gcc").arg("-print-file-name=libc.so.6").ok().stdout.trim().into()
}

impl Lab {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// With the lab's key and repository, and a state of its own.
    pub fn world(&self) -> World {
        let world = World::new();
        for (file, name) in [(&world.key, "key"), (&world.public_key, "key.pub")] {
            if !self.path(name).exists() {
                fs::copy(file, self.path(name)).unwrap();
            }
        }
        World {
            key: self.path("key"),
            public_key: self.path("key.pub"),
            repo: self.path("repo"),
            ..world
        }
    }

    /// Makes `NAME.vmlinux` and `NAME.initrd`. Each of `programs` brings its libraries.
    pub fn make_guest(&self, name: &str, kernel: Kernel, files: &[PathBuf], programs: &[PathBuf]) {
        let root = self.path(&format!("{name}.root"));
        for folder in ["bin", "dev", "etc", "proc", "srv", "sys", "var/lib/nginx"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        for (file, text) in [
            ("etc/passwd", "root:x:0:0::/:/bin/sh\n"),
            ("etc/group", "root:x:0:\n"),
            ("etc/nginx.conf", NGINX_CONFIG),
            ("srv/page", "the page\n"),
        ] {
            fs::write(root.join(file), text).unwrap();
        }
        build_probe(&root.join("bin/probe"));
        Cmd::new("cp").args([own("init"), kernel.file("module")]).args(files).arg(&root).ok();
        Cmd::new("cp").arg("/bin/busybox").args(programs).arg(root.join("bin")).ok();
        for program in programs {
            let needs = Cmd::new("ldd").arg(program).ok().stdout;
            let libraries = needs.split_whitespace().filter(|word| word.starts_with('/'));
            Cmd::new("cp").arg("--parents").args(libraries).arg(&root).ok();
        }
        let pack = Cmd::new("sh").args(["-c", r#"find . | cpio --quiet -o -H newc -R 0:0 >"$0""#]);
        pack.arg(self.path(&format!("{name}.initrd"))).current_dir(&root).ok();
        let vmlinux = self.path(&format!("{name}.vmlinux"));
        match kernel {
            Kernel::Small => {
                let planned = rekindle_build::shuffle_plan::plan(
                    &fs::read(guest::file("small-sections")).unwrap(),
                );
                fs::write(vmlinux, planned.unwrap().unwrap()).unwrap();
            }
            _ => std::os::unix::fs::symlink(kernel.file("vmlinux"), vmlinux).unwrap(),
        }
    }

    /// The same with nginx, `libc-user` and the agent.
    pub fn make_web_guest(&self, name: &str, kernel: Kernel, files: &[PathBuf]) {
        let user = self.path("libc-user");
        Cmd::new("gcc").arg("-fno-builtin").arg(own("libc-user.c")).flag("-o", &user).ok();
        self.make_guest(name, kernel, files, &[nginx(), user, binary("rekindle-patcher")]);
    }

    /// As `nginx-fix`.
    pub fn publish_nginx_fix(&self, program: &Path) {
        self.publish_service_fix("nginx-fix", "nginx-fix.c", program, &[]);
    }

    /// As `libc-fix` and `strlen-fix`.
    pub fn publish_libc_fixes(&self) {
        self.publish_service_fix("libc-fix", "libc-fix.c", &c_library(), &[]);
        self.publish_service_fix("strlen-fix", "libc-fix.c", &c_library(), &["--", "-DSTRLEN"]);
    }

    fn publish_service_fix(&self, name: &str, source: &str, program: &Path, flags: &[&str]) {
        let world = self.world();
        let build = world.rekindle("patch").arg("service").arg(own(source));
        build.flag("--program", program).flag("--output", self.path(name)).args(flags).ok();
        world.publish(self.path(name), name);
    }

    /// Publishes the patch in the file `original` after a change, as the next version of `name`.
    pub fn publish_variant(&self, name: &str, original: &str, change: impl FnOnce(&mut Patch)) {
        let mut patch = Patch::parse(&fs::read(self.path(original)).unwrap()).unwrap();
        change(&mut patch);
        fs::write(self.path("variant"), patch.to_bytes()).unwrap();
        self.world().publish(self.path("variant"), name);
    }

    /// A tree with the kernel's `kernel/sys.c` after a `sed` script.
    pub fn edit_source(&self, name: &str, kernel: Kernel, script: &str) -> PathBuf {
        let tree = self.path(&format!("{name}.source"));
        let original = kernel.file("source").join("kernel/sys.c");
        let edited = Cmd::new("sed").arg(script).arg(&original).ok().stdout;
        assert!(edited != fs::read_to_string(original).unwrap(), "{script} changes nothing");
        fs::create_dir_all(tree.join("kernel")).unwrap();
        fs::write(tree.join("kernel/sys.c"), edited).unwrap();
        fs::copy(kernel.file("source").join("kernel/uid16.h"), tree.join("kernel/uid16.h"))
            .unwrap();
        tree
    }

    pub fn build_command(
        &self,
        world: &World,
        name: &str,
        kernel: Kernel,
        trees: [&Path; 2],
    ) -> Cmd {
        let build = world.rekindle("patch").args(["kernel", "kernel/sys.c", "--json"]);
        let build = build.flag("--kernel", kernel.file("vmlinux"));
        let build = build.flag("--headers", kernel.file("headers")).flag("--original", trees[0]);
        build.flag("--fixed", trees[1]).flag("--output", self.path(name)).limit(guest::LIMIT)
    }

    /// Builds the patches side by side, and publishes them. Returns the builder's reports.
    pub fn publish_fixes(&self, kernel: Kernel, fixes: &[(&str, &str)]) -> Vec<Value> {
        let (world, original) = (self.world(), kernel.file("source"));
        let start = |&(name, script): &(&str, &str)| {
            let fixed = self.edit_source(name, kernel, script);
            self.build_command(&world, name, kernel, [&original, &fixed]).spawn()
        };
        let finish = |(mut build, (name, _)): (Process, &(&str, &str))| {
            let report = build.wait().exits(0).json();
            world.publish(self.path(name), name);
            report
        };
        Vec::from_iter(fixes.iter().map(start)).into_iter().zip(fixes).map(finish).collect()
    }
}

/// Runs this program again where KVM works, with `variable` naming the lab. Returns the last line of
/// JSON that it prints, and whether that was under emulation.
pub fn with_kvm(lab: &Lab, variable: &str, argument: &str) -> (Value, bool) {
    let mut command = std::process::Command::new(project_root().join("scripts/with-kvm"));
    command.arg(std::env::current_exe().unwrap()).arg(argument).env(variable, &lab.0);
    let output = command.output().unwrap();
    let (said, warned) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let found = said.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    (
        found.unwrap_or_else(|| panic!("no figures in {said}{warned}")),
        warned.contains("under emulation"),
    )
}
