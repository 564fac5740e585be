//! The layers of the test image. They hold whatever is easily lost on the way to ext4.

use std::fs;

use rekindle_e2e::Cmd;
use tar::{Builder, EntryType, Header};

/// Describes every file under the folder `$1`, in a way that depends on no file system.
const LIST: &str = r#"#!/bin/sh
cd "$1"
each() { find . -path ./lost+found -prune -o "$@"; }
{
    each -type d -exec stat -c '%n %A %u:%g %y' {} +
    each ! -type d -exec stat -c '%N %A %u:%g %y, %s bytes, %h links, device %t:%T' {} +
    each -type f -exec sha256sum {} +
    each -exec getfattr -h -d -m - -e hex {} + |
        awk '/^# file/ { file = $0 } /^[^#]/ { print file, $0 }'
} | sort
"#;

const ENTRYPOINT: &str = r#"#!/bin/sh
echo "$(id) in $PWD, home $HOME, $GREETING, $*"
echo "to standard error" >/dev/stderr
cat
sleep 1000 &
exit 42
"#;

/// Revision 2, effective, with `CAP_DAC_OVERRIDE` and `CAP_FOWNER`, whose bits make a line feed.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// `user::rw- user:1000:r-- group::--- mask::r-- other::---`
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\xe8\x03\0\0\
    \x04\0\0\0\xff\xff\xff\xff\x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

/// Writes members as it is told, with no check of their paths.
pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    fn add(&mut self, kind: EntryType, path: &str, mode: u32, pax: &[(&str, &[u8])], data: &[u8]) {
        let always = [("path", path.as_bytes()), ("mtime", b"1700000000.123456789")];
        self.0.append_pax_extensions(always.into_iter().chain(pax.iter().copied())).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(data.len() as u64);
        header.set_device_major(259).unwrap();
        header.set_device_minor(300).unwrap();
        self.0.append_data(&mut header, "placeholder", data).unwrap();
    }

    pub fn file(&mut self, path: &str, data: impl AsRef<[u8]>) {
        self.add(EntryType::Regular, path, 0o755, &[], data.as_ref());
    }

    pub fn folders(&mut self, paths: &str) {
        paths.split(' ').for_each(|path| self.add(EntryType::Directory, path, 0o755, &[], b""));
    }

    pub fn link(&mut self, kind: EntryType, path: &str, target: &str) {
        self.add(kind, path, 0o777, &[("linkpath", target.as_bytes())], b"");
    }

    pub fn finish(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn all() -> [Vec<u8>; 3] {
    [system(), oddities(), changes()].map(Layer::finish)
}

fn system() -> Layer {
    let mut layer = Layer::new();
    layer.folders(". bin dev etc mnt proc srv sys libs");
    layer.file("bin/busybox", fs::read("/bin/busybox").unwrap());
    layer.link(EntryType::Symlink, "bin/sh", "busybox");
    for applet in ["awk", "cat", "df", "find", "id", "mount", "sha256sum", "sleep", "sort", "stat"]
    {
        layer.link(EntryType::Link, &format!("bin/{applet}"), "bin/busybox");
    }
    // Busybox cannot show extended attributes.
    let libraries = Cmd::new("ldd").arg("/usr/bin/getfattr").ok().stdout;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    for path in libraries.chain(["/usr/bin/getfattr"]) {
        layer.file(&format!("libs/{}", path.rsplit('/').next().unwrap()), fs::read(path).unwrap());
    }
    let getfattr =
        "#!/bin/sh\nexec /libs/ld-linux-x86-64.so.2 --library-path /libs /libs/getfattr \"$@\"\n";
    layer.file("bin/getfattr", getfattr);
    layer.file("bin/list", LIST);
    layer.file("bin/entrypoint", ENTRYPOINT);
    layer.file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n");
    // Otherwise the agent would add it, as a mount point.
    layer.file("etc/hosts", "");
    layer.file("etc/group", "root:x:0:\nusers:x:100:\nextra:x:7:app\n");
    layer
}

fn oddities() -> Layer {
    let mut layer = Layer::new();
    layer.folders("odd many gone gone/sub opaque opaque/sub was-folder");
    let owner: [(_, &[u8]); 2] = [("uid", b"3000000"), ("gid", b"70000")];
    layer.add(EntryType::Regular, "odd/setuid", 0o6751, &owner, b"setuid");
    layer.add(EntryType::Directory, "odd/sticky", 0o1777, &owner, b"");
    layer.add(EntryType::Char, "odd/char", 0o620, &[], b"");
    layer.add(EntryType::Block, "odd/block", 0o660, &owner, b"");
    layer.add(EntryType::Fifo, "odd/fifo", 0o600, &[], b"");
    for (path, mode, key, value) in [
        ("odd/capable", 0o755, "SCHILY.xattr.security.capability", CAPABILITY),
        ("odd/acl", 0o640, "SCHILY.xattr.system.posix_acl_access", ACL),
        ("odd/small-xattr", 0, "SCHILY.xattr.user.note", b"a\nb"),
        ("odd/large-xattr", 0o644, "SCHILY.xattr.user.large", &[b'x'; 300]),
    ] {
        layer.add(EntryType::Regular, path, mode, &[(key, value)], b"data");
    }
    let long = format!("odd/{}", "long näme".repeat(25));
    layer.file(&long, "long");
    layer.link(EntryType::Symlink, "odd/long-link", &format!("/{long}"));
    layer.link(EntryType::Symlink, "shortcut", "odd");
    layer.file("odd/empty", "");
    layer.file("odd/holes", [[0; 4096], [1; 4096]].repeat(9).concat());
    // Enough for a hashed index, which the guest's kernel must find each name in.
    (0..24).for_each(|number| layer.link(EntryType::Link, &format!("many/{number:é>100}"), &long));
    for path in
        ["gone/sub/file", "opaque/old", "opaque/sub/old", "was-folder/a", "was-file", "first"]
    {
        layer.file(path, path);
    }
    layer.link(EntryType::Link, "second", "first");
    layer
}

fn changes() -> Layer {
    let mut layer = Layer::new();
    layer.folders("opaque opaque/sub was-file");
    for path in [".wh.gone", "opaque/sub/new", "opaque/.wh..wh..opq", "odd/.wh.empty"] {
        layer.file(path, "");
    }
    for path in ["was-folder", "was-file/inside", "first", "shortcut/through-a-link"] {
        layer.file(path, "changed");
    }
    layer.link(EntryType::Link, "third", "second");
    // Otherwise umoci leaves it with the time at which it applied the whiteout.
    layer.folders("opaque/sub");
    layer
}
