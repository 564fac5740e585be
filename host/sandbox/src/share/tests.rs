//! Plays a guest whose kernel is hostile. Real guests mount shares in the `sandbox` suite.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use rustix::io::Errno;
use tempfile::TempDir;

use super::wire::kind;
use super::*;

#[derive(Clone, Copy)]
enum Field<'a> {
    Short(u16),
    Word(u32),
    Long(u64),
    Text(&'a str),
}
use Field::*;

struct Guest {
    folder: TempDir,
    session: Session,
}

impl Guest {
    /// Its fid 0 is the folder `share`, which has links that lead to `outside`.
    fn new(read_only: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        for name in ["share", "share/sub", "outside"] {
            fs::create_dir(at(name)).unwrap();
        }
        fs::write(at("outside/secret"), "secret").unwrap();
        fs::write(at("share/file"), "shared").unwrap();
        symlink(at("outside"), at("share/out")).unwrap();
        symlink("../outside/secret", at("share/secret")).unwrap();
        let root = Node::open_root(&at("share")).unwrap().into();
        let mut guest = Self { session: Session::new(root, read_only, None), folder };
        guest.attach();
        guest
    }

    fn attach(&mut self) {
        self.call(kind::ATTACH, &[Word(0), Word(!0), Text(""), Text("/"), Word(!0)]).unwrap();
    }

    fn call(&mut self, kind: u8, fields: &[Field]) -> Result<Vec<u8>, Errno> {
        let mut request = vec![kind, 0, 0];
        for field in fields {
            match *field {
                Short(number) => request.extend(number.to_le_bytes()),
                Word(number) => request.extend(number.to_le_bytes()),
                Long(number) => request.extend(number.to_le_bytes()),
                Text(text) => request.extend([&[text.len() as u8, 0], text.as_bytes()].concat()),
            }
        }
        let mut reply = Reply::default();
        self.session.answer(&request, &mut reply);
        match &reply.finish()[4..] {
            [7, _, _, number, ..] => Err(Errno::from_raw_os_error((*number).into())),
            whole => Ok(whole[3..].to_vec()),
        }
    }

    /// From the root to fid 1.
    fn walk(&mut self, names: &[&str]) -> Result<Vec<u8>, Errno> {
        let start = [Word(0), Word(1), Short(names.len() as u16)];
        self.call(
            kind::WALK,
            &Vec::from_iter(start.into_iter().chain(names.iter().map(|it| Text(it)))),
        )
    }

    fn listing(&self, folder: &str) -> Vec<u8> {
        let mut find = Command::new("find");
        find.arg(self.folder.path().join(folder)).args(["-printf", "%p %M %s %n %U %T@ %C@\n"]);
        find.output().unwrap().stdout
    }
}

#[test]
fn no_name_and_no_link_leads_out() {
    let mut guest = Guest::new(false);
    for names in [&[".."][..], &["sub", "..", ".."], &["../outside"], &["/etc"], &["out", "secret"]]
    {
        assert!(guest.walk(names).is_err(), "{names:?}");
    }
    guest.walk(&["secret"]).unwrap();
    assert_eq!(guest.call(kind::OPEN, &[Word(1), Word(0)]), Err(Errno::ACCESS));
    assert_eq!(guest.call(kind::READ, &[Word(1), Long(0), Word(9)]), Err(Errno::BADF));
    assert!(guest.call(kind::READLINK, &[Word(1)]).unwrap().ends_with(b"../outside/secret"));
    guest.walk(&["file"]).unwrap();
    guest.call(kind::OPEN, &[Word(1), Word(0)]).unwrap();
    assert_eq!(guest.call(kind::READ, &[Word(1), Long(0), Word(!0)]).unwrap(), b"\x06\0\0\0shared");
}

#[test]
fn a_guest_makes_no_device_and_no_program_that_is_roots() {
    let mut guest = Guest::new(false);
    let share = guest.folder.path().join("share");
    let mode = |name| fs::metadata(share.join(name)).unwrap().mode() & 0o7777;
    let device = [Word(0), Text("disk"), Word(0o060666), Word(8), Word(0), Word(0)];
    assert_eq!(guest.call(kind::MKNOD, &device), Err(Errno::PERM));
    guest.walk(&[]).unwrap();
    guest.call(kind::CREATE, &[Word(1), Text("new"), Word(2), Word(0o6777), Word(!0)]).unwrap();
    assert_eq!(mode("new"), 0o777);

    fs::set_permissions(share.join("file"), fs::Permissions::from_mode(0o4755)).unwrap();
    guest.walk(&["file"]).unwrap();
    guest.call(kind::OPEN, &[Word(1), Word(1)]).unwrap();
    guest.call(kind::WRITE, &[Word(1), Long(0), Word(4), Word(0)]).unwrap();
    assert_eq!(mode("file"), 0o755);
}

fn run_wild(guest: &mut Guest) {
    const NAMES: [&str; 10] = [
        "..",
        "out",
        "secret",
        "file",
        "sub",
        "new",
        "../outside",
        "out/secret",
        "../outside/x",
        "",
    ];
    let mut random = fastrand::Rng::with_seed(9);
    let mut successes = 0;
    for round in 0..40_000 {
        if round % 50 == 0 {
            guest.attach();
        }
        let [fid, other] = [(); 2].map(|()| Word(random.u32(..4)));
        let [name, second] = [(); 2].map(|()| Text(random.choice(NAMES).unwrap()));
        let flags = Word(random.choice([0, 1, 2, 0o1000, 0o1002, 0x200]).unwrap());
        let (keep, mode, zero) = (Word(!0), Word(0o777), Long(0));
        let calls: [(u8, &[Field]); 14] = [
            (kind::WALK, &[fid, other, Short(1), name]),
            (kind::WALK, &[Word(0), other, Short(1), name]),
            (kind::WALK, &[fid, other, Short(2), name, second]),
            (kind::OPEN, &[fid, flags]),
            (kind::CREATE, &[fid, name, flags, mode, keep]),
            (kind::WRITE, &[fid, zero, Word(4), keep]),
            (kind::READ, &[fid, zero, keep]),
            (
                kind::SETATTR,
                &[fid, Word(random.u32(..0x200)), mode, keep, keep, zero, zero, zero, zero, zero],
            ),
            (kind::SYMLINK, &[fid, name, second, keep]),
            (kind::MKDIR, &[fid, name, mode, keep]),
            (kind::LINK, &[fid, other, name]),
            (kind::RENAMEAT, &[fid, name, other, second]),
            (kind::UNLINKAT, &[fid, Text("new"), flags]),
            (random.u8(..), &[fid, Long(random.u64(..)), keep, name][..random.usize(..5)]),
        ];
        let (kind, fields) = random.choice(calls).unwrap();
        if let Ok(reply) = guest.call(kind, fields) {
            successes += 1;
            assert!(kind != kind::READ || !reply.ends_with(b"secret"));
        }
    }
    assert!(successes > 1000, "only {successes} requests made sense");
}

#[test]
fn no_run_of_requests_touches_what_is_outside() {
    let mut guest = Guest::new(false);
    let [inside, outside] = ["share", "outside"].map(|name| guest.listing(name));
    run_wild(&mut guest);
    assert_eq!(guest.listing("outside"), outside);
    assert_ne!(guest.listing("share"), inside);
}

#[test]
fn no_run_of_requests_changes_a_read_only_share() {
    let mut guest = Guest::new(true);
    let before = guest.listing("");
    run_wild(&mut guest);
    assert_eq!(guest.listing(""), before);
}
