//! Packing and unpacking, against GNU tar and against archives that a hostile guest could send.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use rekindle_agent::pack::{Source, top_name};
use rekindle_agent::unpack::{Rules, unpack};
use tar::{EntryType, Header};

const REPLACING: Rules = Rules { replaces: true, is_trusted: false, keeps_owners: false };

fn shell(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn listing(folder: &Path) -> String {
    shell(
        folder,
        r"find . -mindepth 1 \( -type l -printf '%p %l\n' \) -o \( -type p -print \) \
            -o -printf '%p %y %m %n %Ts\n' | sort; find . -type f -exec cksum {} + | sort",
    )
}

fn copy(from: &Path, to: &Path, rules: Rules) -> io::Result<()> {
    let mut archive = Vec::new();
    Source::find(from, false)?.pack(&mut archive)?;
    unpack(&archive[..], to, top_name(from), rules)
}

#[test]
fn a_tree_arrives_as_it_does_through_gnu_tar() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name| scratch.path().join(name);
    shell(
        scratch.path(),
        r#"long=$(printf 'n%.0s' $(seq 200)); mkdir -p tree/a/$long/$long tree/closed by-tar
        seq 100000 >tree/a/$long/$long/big; : >tree/empty; echo x >"tree/$(printf 'odd\377 name')"
        ln tree/a/$long/$long/big tree/twin; ln -s /$long/$long tree/far; ln -s 'a//./b/' tree/near
        mkfifo tree/fifo; echo y >tree/closed/in; chmod 750 tree/empty; chmod 555 tree/closed
        find tree -exec touch -h -d 2020-02-02 {} +; tar -cf gnu.tar tree"#,
    );
    let expected = listing(&at("tree"));
    copy(&at("tree"), &at("ours"), Rules::default()).unwrap();
    assert_eq!(listing(&at("ours")), expected);
    copy(&at("tree/."), &at("ours"), REPLACING).unwrap();
    assert_eq!(listing(&at("ours")).lines().count(), expected.lines().count());

    unpack(fs::File::open(at("gnu.tar")).unwrap(), &at("from-tar"), None, Rules::default())
        .unwrap();
    assert_eq!(listing(&at("from-tar/tree")), expected);
    let archive = fs::File::create(at("ours.tar")).unwrap();
    Source::find(&at("tree"), false).unwrap().pack(archive).unwrap();
    shell(scratch.path(), "tar -C by-tar -xpf ours.tar");
    assert_eq!(listing(&at("by-tar/tree")), expected);
    shell(scratch.path(), "chmod -R u+w .");
}

#[test]
fn names_mean_what_they_do_to_docker() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    shell(scratch.path(), "mkdir folder there; echo 1 >folder/file; echo mine >taken");
    for (from, to, made) in [
        ("folder/file", "renamed", "renamed"),
        ("folder/file", "there", "there/file"),
        ("folder", "there/", "there/folder/file"),
        ("folder", "new", "new/file"),
        ("folder/", "slash/", "slash/file"),
        ("folder/.", "content", "content/file"),
    ] {
        copy(&at(from), &at(to), Rules::default()).unwrap();
        assert_eq!(fs::read(at(made)).unwrap(), b"1\n", "{from} to {to}");
    }
    let before = listing(scratch.path());
    for (from, to, cause) in [
        ("absent", "nothing", "No such file"),
        ("folder/file", "absent/", "No such file"),
        ("folder/file", "absent/file", "No such file"),
        ("folder", "taken", "Not a directory"),
        ("folder/file", "taken", "exists already"),
    ] {
        let why = copy(&at(from), &at(to), Rules::default()).unwrap_err().to_string();
        assert!(why.contains(cause), "{from} to {to}: {why}");
    }
    assert_eq!(listing(scratch.path()), before);
}

/// Each entry is a kind, a name, and its content or its target.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let is_link = matches!(kind, EntryType::Link | EntryType::Symlink);
        let (target, content) = if is_link { (text, "") } else { ("", text) };
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o6755);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn nothing_is_written_outside_the_destination() {
    use EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};
    let scratch = tempfile::tempdir().unwrap();
    let outside = scratch.path().join("outside");
    shell(scratch.path(), "mkdir outside; echo mine >outside/secret");
    let before = listing(&outside);
    let top = (Directory, "top", "");
    let long = "x".repeat(2 << 20);
    let cases: [(&[_], bool); 10] = [
        (&[(Regular, "../outside/secret", "x")], false),
        (&[top, (Regular, "top/../../outside/secret", "x")], false),
        (&[top, (Regular, "sibling", "x")], false),
        (&[(Symlink, "top", "../outside"), (Regular, "top/secret", "x")], false),
        (&[top, (Symlink, "top/a", "../../outside"), (Directory, "top/a", "")], false),
        (&[top, (Symlink, "top/a", "../../outside"), (Link, "top/b", "top/a/secret")], false),
        (&[top, (Symlink, "top/a", "../../outside/secret"), (Regular, "top/a", "x")], true),
        (&[top, (Link, "top/a", "../outside/secret")], false),
        (&[top, (Char, "top/null", "")], false),
        (&[(GNULongName, "././@LongLink", &long), top], false),
    ];
    for (number, (entries, is_accepted)) in cases.into_iter().enumerate() {
        let target = scratch.path().join(number.to_string());
        fs::create_dir(&target).unwrap();
        let result = unpack(&forged(entries)[..], &target, Some("top".as_ref()), REPLACING);
        assert_eq!(result.is_ok(), is_accepted, "case {number}: {result:?}");
        assert_eq!(listing(&outside), before, "case {number}");
        assert_eq!(shell(&target, "ls -A -I top; find . -perm /6000"), "", "case {number}");
    }
}

#[test]
fn a_file_is_replaced_only_by_a_whole_one_and_never_through_a_link() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name| scratch.path().join(name);
    shell(scratch.path(), "echo mine >file; ln file twin");
    symlink("twin", at("link")).unwrap();
    let archive = forged(&[(EntryType::Regular, "top", "new content")]);
    let onto = |archive: &[u8], name| unpack(archive, &at(name), Some("top".as_ref()), REPLACING);
    for name in ["file", "absent"] {
        assert!(onto(&archive[..515], name).unwrap_err().to_string().contains("cut short"));
    }
    assert_eq!(shell(scratch.path(), "ls -A; cat file"), "file\nlink\ntwin\nmine\n");
    onto(&archive, "file").and(onto(&archive, "link")).unwrap();
    assert_eq!(shell(scratch.path(), "cat twin file link"), "mine\nnew contentnew content");
    assert_eq!(fs::metadata(at("file")).unwrap().mode() & 0o7777, 0o755);
}
