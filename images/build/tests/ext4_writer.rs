//! What the writer makes, read back with `e2fsck` and `debugfs`.

use std::io::{self, Read};
use std::process::Command;

use rekindle_build::ext4::{Attributes, Error, Kind, NodeId, Time, Tree, Xattrs};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

const ROOT: NodeId = Tree::ROOT;

fn tree() -> Tree {
    Tree::new(tempfile::tempfile().unwrap())
}

fn add(tree: &mut Tree, folder: NodeId, name: &str, kind: Kind) -> NodeId {
    tree.create(folder, name.as_bytes(), kind, Attributes::of_plain_folder()).unwrap()
}

fn add_file(tree: &mut Tree, folder: NodeId, name: &str, data: &[u8]) -> NodeId {
    let content = tree.store(data.len() as u64, data).unwrap();
    add(tree, folder, name, Kind::File(content))
}

struct Disk(NamedTempFile);

impl Disk {
    #[track_caller]
    fn of(tree: Tree) -> Self {
        let size = tree.ample_size();
        Self::sized(tree, size).unwrap()
    }

    /// Each one has passed `e2fsck`.
    #[track_caller]
    fn sized(tree: Tree, size: u64) -> Result<Self, Error> {
        let disk = Self(NamedTempFile::new().unwrap());
        tree.write(disk.0.as_file(), size)?;
        let said = String::from_utf8(disk.tool("e2fsck", &["-fn"])).unwrap();
        // It exits with 0 after some complaints, such as wrong totals.
        assert_eq!(said.lines().filter(|line| !line.starts_with("Pass ")).count(), 1, "{said}");
        Ok(disk)
    }

    #[track_caller]
    fn tool(&self, name: &str, arguments: &[&str]) -> Vec<u8> {
        let mut command = Command::new(name);
        command.env_clear().env("PATH", "/usr/sbin:/sbin").env("TZ", "GMT0");
        let output = command.args(arguments).arg(self.0.path()).output().expect("e2fsprogs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        output.stdout
    }

    fn read(&self, path: &str) -> Vec<u8> {
        self.tool("debugfs", &["-R", &format!("cat {path}")])
    }

    #[track_caller]
    fn shows(&self, request: &str, expected: &[&str]) {
        let said = self.tool("debugfs", &["-R", request]);
        let said = String::from_utf8_lossy(&said).split_whitespace().collect::<Vec<_>>().join(" ");
        for words in expected {
            assert!(said.contains(words), "no {words:?} in: {said:.2000}");
        }
    }
}

#[test]
fn every_kind_of_file_keeps_its_attributes() {
    let mut tree = tree();
    let file = add_file(&mut tree, ROOT, "file", b"hello");
    let modified = Time { seconds: 5_000_000_000, nanoseconds: 1 };
    let attributes =
        Attributes { mode: 0o6751, uid: 70_000, gid: 80_000, modified, ..Attributes::default() };
    tree.set_attributes(file, attributes).unwrap();
    tree.link(ROOT, b"twin", file).unwrap();
    add(&mut tree, ROOT, "short", Kind::Symlink(vec![b's'; 59]));
    add(&mut tree, ROOT, "long", Kind::Symlink(vec![b'l'; 60]));
    add(&mut tree, ROOT, "null", Kind::CharDevice { major: 1, minor: 3 });
    add(&mut tree, ROOT, "nvme", Kind::BlockDevice { major: 259, minor: 70_000 });
    add(&mut tree, ROOT, "fifo", Kind::Fifo);
    add(&mut tree, ROOT, "socket", Kind::Socket);

    let disk = Disk::of(tree);
    let expected = ["06751", "User: 70000 Group: 80000", "Links: 2", ":00000005 -- Fri Jun 11"];
    disk.shows("stat twin", &expected);
    assert_eq!(disk.read("twin"), b"hello");
    disk.shows("stat short", &[&"s".repeat(59)]);
    assert_eq!(disk.read("long"), [b'l'; 60]);
    disk.shows("stat null", &["character special", "01:03"]);
    disk.shows("stat nvme", &["block special", "259:70000"]);
    disk.shows("stat fifo", &["FIFO"]);
    disk.shows("stat socket", &["socket"]);
}

#[test]
fn extended_attributes_go_in_the_inode_or_a_block() {
    let mut tree = tree();
    let lengths = (0..80).chain([4000]);
    for length in lengths.clone() {
        let mut xattrs = Xattrs::default();
        xattrs.set("user.é".as_bytes(), &vec![b'v'; length]).unwrap();
        xattrs.set(b"trusted.b", b"1").unwrap();
        xattrs.set(b"com.apple.quarantine", b"dropped").unwrap();
        let attributes = Attributes { xattrs, ..Attributes::default() };
        tree.create(ROOT, length.to_string().as_bytes(), Kind::Fifo, attributes).unwrap();
    }
    let disk = Disk::of(tree);
    disk.shows("stat 1", &["File ACL: 0", "(1) = \"v\"", "trusted.b (1) = \"1\""]);
    disk.shows("ea_get 4000 user.é", &[&"v".repeat(4000)]);
    assert!(Xattrs::default().set(b"user.a", &[0; 4096]).is_err());
    assert!(Xattrs::default().set(b"system.posix_acl_access", b"\x02\0\0\0short").is_err());
}

#[test]
fn large_folders_get_an_index_of_one_level_or_two() {
    let mut tree = tree();
    for (name, count, length) in [("one", 300, 20), ("two", 9000, 240)] {
        let folder = add(&mut tree, ROOT, name, Kind::Folder);
        for number in 0..count {
            add(
                &mut tree,
                folder,
                &format!("é{number:0width$}", width = number % 14 + length),
                Kind::Fifo,
            );
        }
    }
    let disk = Disk::of(tree);
    disk.shows("htree one", &["Indirect levels: 0"]);
    disk.shows("htree two", &["Indirect levels: 1"]);
}

#[test]
fn very_many_folders_fit_side_by_side_or_inside_each_other() {
    let mut tree = tree();
    let wide = add(&mut tree, ROOT, "wide", Kind::Folder);
    for number in 0..65_000 {
        add(&mut tree, wide, &number.to_string(), Kind::Folder);
    }
    (0..2000).fold(ROOT, |folder, _| add(&mut tree, folder, "deep", Kind::Folder));
    Disk::of(tree).shows("stat wide", &["Links: 1 "]);
}

#[test]
fn holes_and_long_files_read_back() {
    let mut tree = tree();
    // More extents than one level of nodes holds.
    let holed = |number: u32| [[0; 4096], [number as u8 | 1; 4096]];
    let holed = (0..1500).flat_map(holed).flatten().chain([0; 5000]).collect::<Vec<u8>>();
    add_file(&mut tree, ROOT, "holed", &holed);
    // It lies across the first copy of the superblock.
    let size = 140 << 20;
    let content = tree.store(size, io::repeat(7).take(size - 3).chain(&b"end"[..])).unwrap();
    add(&mut tree, ROOT, "long", Kind::File(content));

    let disk = Disk::of(tree);
    assert!(disk.read("holed") == holed);
    disk.shows("extents holed", &["0/ 2"]);
    let long = disk.read("long");
    assert!(long.len() as u64 == size && long.ends_with(b"\x07end"));
    assert!(long[..long.len() - 3].iter().all(|&byte| byte == 7));
}

#[test]
fn any_size_gives_a_sound_file_system_or_a_refusal() {
    let mut rng = fastrand::Rng::with_seed(1);
    let group = 128 << 20;
    let edges = [0, 4096, 1 << 20, 5 << 20, group, group + 4096, group + (1 << 19), 130 * group];
    for size in edges.into_iter().chain((0..8).map(|_| rng.u64(..10 * group))) {
        let mut tree = tree();
        add_file(&mut tree, ROOT, "file", &[1; 10_000]);
        match Disk::sized(tree, size) {
            Ok(disk) => assert_eq!(disk.read("file"), [1; 10_000]),
            Err(error) => assert!(matches!(error, Error::NoRoom) && size < 5 << 20, "{size}"),
        }
    }
}

#[test]
fn the_bytes_depend_on_the_files_alone() {
    let digest = |names: &[&str]| {
        let mut tree = tree();
        for name in names {
            add_file(&mut tree, ROOT, name, name.repeat(5000).as_bytes());
        }
        tree.remove(ROOT, b"gone");
        let disk = Disk::sized(tree, 8 << 20).unwrap();
        format!("{:x}", Sha256::digest(std::fs::read(disk.0.path()).unwrap()))
    };
    assert_eq!(digest(&["a", "b"]), digest(&["gone", "b", "a", "b"]));
    // A change here gives every image that is published again a new root hash.
    assert_eq!(
        digest(&["a", "b"]),
        "1430a4a9c5665deffae49789b52fcac19ddc934df37910beaeb3668f58c26493"
    );
}
