//! The image `db`, in which SQLite takes statements from a FIFO, and a host with a repository of its own.

use std::ops::Deref;
use std::path::PathBuf;

use rekindle_e2e::sandboxes::{Host, Installed};
use rekindle_e2e::{Cmd, suite};
use serde_json::Value;

const IMAGE: &str = r#"
cp -a box db; mkdir db/data
cp --parents -L /usr/bin/sqlite3 $(ldd /usr/bin/sqlite3 | grep -o '/[^ ]*') db
cat >db/bin/ask <<'END'
#!/bin/sh
mkfifo /tmp/answer-$$
printf '.once /tmp/answer-%s\n%s\n' $$ "$1" >/tmp/sql
cat /tmp/answer-$$
END
chmod +x db/bin/ask"#;

/// Nothing is ever synced, and `notes` is only in the process's memory. Each transaction moves one
/// unit from an account to another, so that their sum stays 0.
const SERVICE: &str = r#"
mkfifo /tmp/sql; echo served >/tmp/index.html; httpd -h /tmp
{
    echo 'pragma journal_mode = wal; pragma synchronous = off; pragma temp_store = memory;'
    echo 'create table moves(amount, padding); create temp table notes(text);'
    while sleep 0.2; do
        echo 'begin; insert into moves values (1, randomblob(2000)), (-1, null); commit;'
    done
} >/tmp/sql &
exec sqlite3 /data/db <>/tmp/sql"#;

pub struct Fixture(Installed);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Installed(folder))
    }

    fn prepare(&self) {
        self.0.prepare(|publisher| {
            publisher.command("sh").args(["-ec", IMAGE]).ok();
            publisher.publish(publisher.path("db"), "db");
        });
    }
}

/// A host that has a copy of the repository, and signs checkpoints with a key of its own.
pub struct Site(Host);

impl Deref for Site {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl Fixture {
    pub fn site(&self) -> Site {
        let host = self.0.host();
        host.shell(&format!("cp -r {:?} repo", self.0.path("repo")));
        host.rekindle("keygen own").ok();
        Site(host)
    }

    /// It trusts the key of `site` for checkpoints, and for nothing else.
    pub fn empty_host(&self, site: &Site, origin: &str, settings: &str) -> Site {
        let host = self.0.host();
        let publisher = self.0.path("key.pub");
        let own = site.path("own.pub");
        let config = format!(
            "state_dir = 'state'\norigins = [{origin:?}]\n{settings}\n\
             trust = [{publisher:?}, {{ key = {own:?}, images = ['saved*'] }}]\n"
        );
        std::fs::write(host.path("rekindle.toml"), config).unwrap();
        host.shell(&format!("ln -s {:?} {:?} {own:?} .", site.path("repo"), site.path("own")));
        Site(host)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }
}

impl Site {
    pub fn start_database(&self, vm: &str, flags: &str) {
        let run = self.rekindle(&format!("run db -d --memory 128 --name {vm} {flags} -- sh -c"));
        run.arg(SERVICE).ok();
        self.await_log(vm, "wal");
    }

    #[track_caller]
    pub fn ask(&self, vm: &str, sql: &str) -> String {
        self.rekindle("exec").args([vm, "ask", sql]).ok().stdout.trim().to_owned()
    }

    /// Checks the database's file through a new process too, and returns the notes.
    #[track_caller]
    pub fn notes_of_sound_database(&self, vm: &str) -> String {
        let check = "sync; echo 3 >/proc/sys/vm/drop_caches
            sqlite3 /data/db 'pragma integrity_check; select sum(amount) from moves'";
        assert_eq!(self.inside(vm, check), "ok\n0\n");
        self.ask(vm, "select group_concat(text) from notes;")
    }

    pub fn checkpoint_command(&self, vm: &str, flags: &str) -> Cmd {
        self.rekindle(&format!("checkpoint {vm} --name saved --json {flags}"))
    }

    #[track_caller]
    pub fn checkpoint(&self, vm: &str, flags: &str) -> Value {
        self.checkpoint_command(vm, &format!("--key own --repo repo {flags}")).ok().json()
    }

    pub fn repo(&self) -> String {
        self.path("repo").display().to_string()
    }
}

#[track_caller]
pub fn number(report: &Value, field: &str) -> u64 {
    report[field].as_u64().unwrap_or_else(|| panic!("no {field} in {report}"))
}
