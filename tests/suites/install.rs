//! Installs Rekindle as a new user would, and follows the getting-started page, as an ordinary user.
//!
//! The package holds the binaries that the tests were built with. `cargo install` gets the last
//! commit, and builds it without optimization to save time.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, Scratch, binary, guest, network, project_root};

const USER: &str = "4321";
const FROM_GIT_CASE: &str = "the_binaries_from_git_lead_to_a_healed_guest";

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

const PACKAGE: &str = r#"
"$project/scripts/dist" "$binaries"
chmod 755 .
mkdir debian
tar -xpf "$("$project/images/guests/make" a.tar)" -C debian --numeric-owner
mkdir debian/packages
# What the package depends on, from this machine's sources.
wanted=$(dpkg-deb -f "$project"/target/dist/*.deb Depends | tr , '\n' | awk '{print $1}')
closure=$(apt-cache depends --recurse --important $wanted busybox-static | grep '^[a-z]' | sort -u)
lacking=$(comm -23 - <(chroot debian dpkg-query -Wf '${Package}\n' | sort) <<<"$closure" | grep -v debconf || true)
(cd debian/packages && apt-get -qq -o APT::Sandbox::User=root download $lacking)
cp "$project"/target/dist/*.deb debian/packages
chroot debian sh -c 'apt-get -qy --no-install-recommends install /packages/*.deb'
mkdir tarball
tar -xzf "$project"/target/dist/*.tar.gz -C tarball --strip-components=1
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
        let page = fs::read_to_string(project_root().join("docs/getting-started.md")).unwrap();
        let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        shell(PACKAGE, &self.0);
        fs::write(self.0.join("debian/page.sh"), blocks.collect::<String>()).unwrap();
        if suite::includes(FROM_GIT_CASE) {
            shell(FROM_GIT, &self.0);
        }
    }
}

/// With a home and a `/dev` of its own, in which only the group `kvm` may open `/dev/kvm`.
fn follow_the_page(root: &Path, path: &str, page: &Path) {
    network::make_tap();
    let script = format!(
        r#"cd "$0"; mount -t tmpfs tmpfs mnt; mkdir mnt/dev; cp -a /dev/{{null,zero,urandom,random,kvm}} mnt/dev
        chown 0:{USER} mnt/dev/kvm; chmod 660 mnt/dev/kvm; install -d -o {USER} mnt/home
        mount --bind mnt/dev dev; mount -t proc proc proc
        exec chroot . setpriv --reuid {USER} --regid {USER} --clear-groups env -i -C /mnt/home HOME=/mnt/home \
            TMPDIR=/mnt/home PATH="$1:/usr/bin:/bin" sh -e "$2""#
    );
    let unshare = Cmd::new("unshare").args(["--mount", "bash", "-ec", &script]);
    let output = unshare.arg(root).arg(path).arg(page).limit(guest::LIMIT).ok();
    let mut said = output.stdout.as_str();
    for words in [
        "a trial guest booted",
        "is damaged",
        "check exits with 3",
        "Hello from a healed disk",
        "is sound",
    ] {
        said = said.split_once(words).unwrap_or_else(|| panic!("no {words:?} from {output}")).1;
    }
}

fn the_package_leads_to_a_healed_guest(fixture: &Fixture) {
    follow_the_page(&fixture.0.join("debian"), "/usr/bin", Path::new("/page.sh"));
}

fn the_binaries_from_git_lead_to_a_healed_guest(fixture: &Fixture) {
    let path = fixture.0.join("cargo/bin");
    follow_the_page(Path::new("/"), path.to_str().unwrap(), &fixture.0.join("debian/page.sh"));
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
    let example = fs::read_to_string(fixture.0.join("tarball/etc/rekindle/rekindle.toml")).unwrap();
    let settings = example
        .lines()
        .filter(|line| !line.starts_with("# "))
        .map(|line| line.trim_start_matches('#'));
    let scratch = Scratch::default();
    fs::write(scratch.path("all.toml"), Vec::from_iter(settings).join("\n")).unwrap();
    let daemon = Cmd::new(fixture.0.join("tarball/bin/rekindle"))
        .arg("daemon")
        .flag("--config", scratch.path("all.toml"));
    daemon.flag("--state-dir", scratch.path("state")).run().refuses(1, &["keys/platform.pub"]);
}

const WITH_KVM: &[Case<Fixture>] = &[
    (FROM_GIT_CASE, the_binaries_from_git_lead_to_a_healed_guest),
    ("the_package_leads_to_a_healed_guest", the_package_leads_to_a_healed_guest),
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, &[("the_package_has_its_other_parts", the_package_has_its_other_parts)])
}
