//! Installs Rekindle as a new user would, and follows each of `docs/guides`, as an ordinary user.
//!
//! The package holds the binaries that the tests were built with. `cargo install` gets the last
//! commit, and builds it without optimization to save time.

#[path = "install/guide.rs"]
mod guide;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, Scratch, binary, project_root};

const USER: &str = "4321";
const FROM_GIT_CASE: &str = "the_binaries_from_git_lead_to_a_healed_guest";

/// Where the installation guide unpacks the tarball, within the fixture.
const TARBALL: &str = "debian/home/rekindle";

struct Fixture(PathBuf);

/// With the user's settings for apt and cargo, and with no limit.
fn shell(script: &str, folder: &Path) {
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).current_dir(folder).env("project", project_root());
    let output = bash.env("binaries", binary("rekindle").parent().unwrap()).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

/// A Debian that has all that the package needs, and the package and the tarball in `/packages`.
const DEBIAN: &str = r#"
"$project/scripts/dist" "$binaries"
chmod 755 .
mkdir debian
tar -xpf "$("$project/images/guests/make" a.tar)" -C debian --numeric-owner
mkdir debian/packages
# What the package depends on, from this machine's sources.
wanted=$(dpkg-deb -f "$project"/target/dist/*.deb Depends | tr , '\n' | awk '{print $1}')
closure=$(apt-cache depends --recurse --important $wanted busybox-static sudo | grep '^[a-z]' | sort -u)
lacking=$(comm -23 - <(chroot debian dpkg-query -Wf '${Package}\n' | sort) <<<"$closure" | grep -v debconf || true)
(cd debian/packages && apt-get -qq -o APT::Sandbox::User=root download $lacking)
chroot debian sh -c 'apt-get -qy --no-install-recommends install /packages/*.deb'
cp "$project"/target/dist/* debian/packages
"#;

/// What two guides ask their reader to bring. They are copies, which an ordinary user can read.
const READERS_FILES: &str = r#"
for name in kernel vmlinux headers source module; do
    cp -r "$("$project/images/guests/make" small-$name)" $name
done
mkdir -p root/{bin,dev,sbin}
cp /bin/busybox root/bin
printf '#!/bin/busybox sh\nprintf "guest login: "; read -r _\n' >root/sbin/init
chmod +x root/sbin/init
/sbin/mke2fs -q -t ext4 -d root rootfs 16M
chmod -R a+rX kernel vmlinux headers source module rootfs
"#;

const FROM_GIT: &str = r#"
cargo install --locked --debug --config 'profile.dev.opt-level=0' --config 'profile.dev.package."*".opt-level=0' \
    --config 'profile.dev.package.sha2.opt-level=2' --target-dir "$project/target/tools/install" \
    --root cargo --git "file://$project" rekindle-cli rekindle-vmm
"$project/images/guests/install" cargo/bin/guest
"#;

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        shell(DEBIAN, &self.0);
        let debian = Cmd::new("unshare").args(["--net", "chroot"]).arg(self.0.join("debian"));
        let root = ["env", "-i", "-C", "/packages", "HOME=/home", "PATH=/usr/bin:/usr/sbin"];
        guide::follow("install", debian.args(root));
        shell(READERS_FILES, &self.0);
        if suite::includes(FROM_GIT_CASE) {
            shell(FROM_GIT, &self.0);
        }
    }
}

/// Runs its further arguments as an ordinary user under `root`, with the programs in `bin`. The user has
/// a network of only loopback, a new home, and a `/dev` in which only the group `kvm` may open `/dev/kvm`.
fn machine(root: &Path, bin: &Path) -> Cmd {
    let script = format!(
        r#"cd "$0"; mount -t tmpfs tmpfs mnt; mkdir mnt/dev; cp -a /dev/{{null,zero,urandom,random,kvm}} mnt/dev
        chown 0:{USER} mnt/dev/kvm; chmod 660 mnt/dev/kvm; install -d -o {USER} mnt/home
        mount --bind mnt/dev dev; mount -t proc proc proc; ip link set lo up
        exec chroot . setpriv --reuid {USER} --regid {USER} --clear-groups env -i -C /mnt/home HOME=/mnt/home \
            TMPDIR=/mnt/home PATH="$1:/usr/bin:/bin" "${{@:2}}""#
    );
    // Whatever a guide leaves running ends with its shell, the first process of the namespace.
    let unshare = Cmd::new("unshare").args(["--mount", "--net", "--pid", "--fork"]);
    unshare.args(["bash", "-ec", &script]).args([root, bin])
}

impl Fixture {
    fn with_package(&self) -> Cmd {
        machine(&self.0.join("debian"), Path::new("/usr/bin"))
    }

    /// On this machine, which has the compiler. Each variable names a file of [`READERS_FILES`].
    fn with_tarball(&self, variables: &[(&str, &str)]) -> Cmd {
        let set = |(name, file): &(&str, &str)| format!("{name}={}", self.0.join(file).display());
        machine(Path::new("/"), &self.0.join(TARBALL).join("bin")).args(variables.iter().map(set))
    }
}

/// A case that follows a guide, on the machine that the expression gives.
macro_rules! guide {
    ($name:literal, |$fixture:ident| $machine:expr) => {
        (concat!("guide::", $name), |$fixture| guide::follow($name, $machine))
    };
}

/// The fixture itself follows `install`.
const GUIDES: &[Case<Fixture>] = &[
    guide!("patch-a-kernel", |fixture| fixture.with_tarball(&[
        ("KERNEL", "kernel"),
        ("HEADERS", "headers"),
        ("SOURCE", "source"),
        ("MODULE", "module"),
    ])),
    guide!("run-an-image", |fixture| fixture.with_package()),
    guide!("run-a-service", |fixture| fixture.with_tarball(&[])),
    guide!("move-and-fork", |fixture| fixture.with_tarball(&[])),
    guide!("run-a-fleet", |fixture| fixture.with_package()),
    guide!("recover-a-machine", |fixture| fixture.with_package()),
    guide!("publish-and-update", |fixture| fixture.with_package()),
    guide!("replace-firecracker", |fixture| fixture
        .with_tarball(&[("KERNEL", "vmlinux"), ("ROOTFS", "rootfs")])),
];

fn each_guide_has_a_case(_: &Fixture) {
    let followed = GUIDES.iter().map(|(case, _)| case.trim_start_matches("guide::"));
    let followed = followed.chain(["install"]).map(|name| format!("{name}.md"));
    let pages = fs::read_dir(guide::folder()).unwrap();
    let pages = pages.map(|page| page.unwrap().file_name().into_string().unwrap());
    assert_eq!(BTreeSet::from_iter(pages), BTreeSet::from_iter(followed));
}

fn the_binaries_from_git_lead_to_a_healed_guest(fixture: &Fixture) {
    let bin = fixture.0.join("cargo/bin");
    guide::follow("run-an-image", machine(Path::new("/"), &bin));
    let kernel = format!("KERNEL={}", bin.join("guest/kernel").display());
    guide::follow("recover-a-machine", machine(Path::new("/"), &bin).arg(kernel));
}

fn the_package_has_its_other_parts(fixture: &Fixture) {
    let in_debian = |script: &str| {
        // systemd-analyze writes to both.
        let enter =
            r#"mount -t tmpfs run run; mount -t tmpfs tmp tmp; exec chroot . bash -ec "$0""#;
        let unshare = Cmd::new("unshare").args(["--mount", "sh", "-ec", enter, script]);
        unshare.current_dir(fixture.0.join("debian")).ok()
    };
    let inside = |script| in_debian(script).stdout;
    inside(
        "id rekindle; test -f /usr/src/rekindle-*/dkms.conf; grep -q 'GPL-2.0' /usr/share/doc/rekindle/copyright",
    );
    assert!(inside("zcat /usr/share/man/man1/rekindle-publish.1.gz").contains("min\\-version"));
    let complete = ". /usr/share/bash-completion/completions/rekindle; COMP_WORDS=(rekindle hea) COMP_CWORD=1; \
                    _rekindle rekindle hea rekindle; echo $COMPREPLY";
    assert_eq!(inside(complete), "heal\n");
    for unit in ["rekindle.service", "rekindle-origin.service"] {
        assert_eq!(in_debian(&format!("systemd-analyze verify --man=no {unit}")).stderr, "");
        in_debian(&format!("systemd-analyze security --offline=true --threshold=25 {unit}"));
    }

    // Each commented setting is one that exists: only the key, which does not, is refused.
    let tarball = fixture.0.join(TARBALL);
    let example = fs::read_to_string(tarball.join("etc/rekindle/rekindle.toml")).unwrap();
    let settings = example
        .lines()
        .filter(|line| !line.starts_with("# "))
        .map(|line| line.trim_start_matches('#'));
    let scratch = Scratch::default();
    fs::write(scratch.path("all.toml"), Vec::from_iter(settings).join("\n")).unwrap();
    let daemon = Cmd::new(tarball.join("bin/rekindle"))
        .arg("daemon")
        .flag("--config", scratch.path("all.toml"));
    daemon.flag("--state-dir", scratch.path("state")).run().refuses(1, &["keys/platform.pub"]);
}

const FROM_GIT_CASES: &[Case<Fixture>] =
    &[(FROM_GIT_CASE, the_binaries_from_git_lead_to_a_healed_guest)];

const WITHOUT_KVM: &[Case<Fixture>] = &[
    ("the_package_has_its_other_parts", the_package_has_its_other_parts),
    ("each_guide_has_a_case", each_guide_has_a_case),
];

fn main() -> ExitCode {
    suite::run(&[FROM_GIT_CASES, GUIDES].concat(), WITHOUT_KVM)
}
