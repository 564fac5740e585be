//! The rules of layers, and archives that are damaged or hostile.

use rekindle_build::container::{add_layer, add_root};
use rekindle_build::ext4::{Kind, NodeId, Time, Tree, Xattrs};
use tar::{Builder, EntryType, Header};

/// Each is `file`, `folder/`, `symlink -> target` or `link => target`. Nothing is checked.
fn archive(members: &[&str]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for member in members {
        let (kind, path, link) = match member.split(' ').collect::<Vec<_>>()[..] {
            [path, "->", target] => (EntryType::Symlink, path, target),
            [path, "=>", target] => (EntryType::Link, path, target),
            _ if member.ends_with('/') => (EntryType::Directory, *member, ""),
            _ => (EntryType::Regular, *member, ""),
        };
        let pax = [("path", path.as_bytes()), ("linkpath", link.as_bytes())];
        append(&mut builder, kind, &pax);
    }
    builder.into_inner().unwrap()
}

fn append(builder: &mut Builder<Vec<u8>>, kind: EntryType, pax: &[(&str, &[u8])]) {
    builder.append_pax_extensions(pax.iter().copied()).unwrap();
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(0);
    builder.append_data(&mut header, "short", &[][..]).unwrap();
}

fn empty() -> Tree {
    Tree::new(tempfile::tempfile().unwrap())
}

fn leaves(tree: &Tree, folder: NodeId) -> Vec<String> {
    let describe = |(name, node): (&[u8], NodeId)| {
        let name = String::from_utf8_lossy(name);
        match (tree.kind(node), leaves(tree, node)) {
            (Kind::Folder, inside) if inside.is_empty() => vec![format!("{name}/")],
            (Kind::Folder, inside) => inside.iter().map(|leaf| format!("{name}/{leaf}")).collect(),
            (Kind::Symlink(_), _) => vec![format!("{name}@")],
            _ => vec![name.into_owned()],
        }
    };
    tree.children(folder).flat_map(describe).collect()
}

fn apply(layers: &[&[&str]]) -> Result<String, String> {
    let mut tree = empty();
    for layer in layers {
        add_layer(&mut tree, &archive(layer)[..]).map_err(|why| why.to_string())?;
    }
    Ok(leaves(&tree, Tree::ROOT).join(" "))
}

#[test]
fn whiteouts_hide_earlier_layers_only_wherever_they_stand() {
    let base: &[&str] = &["a/old", "a/sub/old", "b"];
    for (layer, expected) in [
        (&[".wh.a", "nowhere/.wh.x"][..], "b"),
        (&["a/.wh..wh..opq", "a/sub/new"], "a/sub/new b"),
        (&["a/sub/new", "a/.wh..wh..opq"], "a/sub/new b"),
        (&["a/new", ".wh.a"], "a/new b"),
        (&["c", ".wh.c", ".wh..", ".wh..."], "a/old a/sub/old b c"),
        (&["twin => b", ".wh..wh..opq"], "twin"),
        (&["a", "b/"], "a b/"),
        (&["a/"], "a/old a/sub/old b"),
    ] {
        assert_eq!(apply(&[base, layer]).unwrap(), expected, "{layer:?}");
    }
}

#[test]
fn a_folder_may_replace_a_file_and_the_reverse() {
    let base: &[&str] = &["a/old", "b", "c/old"];
    for (layer, expected) in [
        (&["b/new"][..], "a/old b/new c/old"),
        (&["b/.wh..wh..opq", "b/new"], "a/old b/new c/old"),
        (&["a", "a/.wh.old"], "a b c/old"),
        (&["a -> c", "a/.wh.old", "a/.wh..wh..opq"], "a@ b c/old"),
    ] {
        assert_eq!(apply(&[base, layer]).unwrap(), expected, "{layer:?}");
    }
}

#[test]
fn what_aufs_left_is_dropped_and_its_hard_links_are_kept() {
    let leftovers = [".wh..wh.aufs", ".wh..wh.orph/", ".wh..wh.plnk/", ".wh..wh.plnk/12.34"];
    let layer = [&leftovers[..], &[".x", "a => .wh..wh.plnk/12.34"]].concat();
    assert_eq!(apply(&[&layer]).unwrap(), ".x a");
}

#[test]
fn paths_and_links_stay_inside_the_root() {
    let base: &[&str] = &["usr/lib/old", "lib -> usr/lib", "usr/up -> ../../..", "usr/abs -> /etc"];
    let layer =
        &["../../a", "/b", "usr/up/c", "usr/abs/d", "lib/e", "lib/.wh.old", "f => ../lib/e"];
    assert_eq!(apply(&[base, layer]).unwrap(), "a b c etc/d f lib@ usr/abs@ usr/lib/e usr/up@");
}

#[test]
fn what_cannot_be_applied_is_refused_by_name() {
    for (layer, words) in [
        (&["twin => /etc/passwd"][..], "\"twin\": it is a hard link to a file that does not exist"),
        (&["a/", "a/twin => a"], "cannot point to a folder"),
        (&["a -> b", "b -> a", "a/c"], "too many symbolic links"),
        (&["a", "a/b\n"], "\"a/b\\n\": it lies inside something that is not a folder"),
        (&[".. -> x"], "the root must be a folder"),
        (&[&"n".repeat(256)], "longer than 255"),
        (&[&"n/".repeat(3000)], "longer than 4096"),
        (&[&"n".repeat(2 << 20)], "over 1 MiB"),
    ] {
        let refusal = apply(&[layer]).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn pax_records_hold_any_bytes_and_large_numbers() {
    let mut builder = Builder::new(Vec::new());
    let pax: [(_, &[u8]); 3] =
        [("SCHILY.xattr.user.a", b"\n\0=\n"), ("uid", b"4000000000"), ("mtime", b"-1.25")];
    append(&mut builder, EntryType::Regular, &pax);
    let mut tree = empty();
    add_layer(&mut tree, &builder.into_inner().unwrap()[..]).unwrap();

    let found = tree.attributes(tree.child(Tree::ROOT, b"short").unwrap());
    let mut xattrs = Xattrs::default();
    xattrs.set(b"user.a", b"\n\0=\n").unwrap();
    let modified = Time { seconds: -2, nanoseconds: 750_000_000 };
    assert_eq!((&found.xattrs, found.uid, found.modified), (&xattrs, 4_000_000_000, modified));
}

#[test]
fn a_root_file_system_has_no_whiteouts_and_must_be_whole() {
    let tar = archive(&["a", ".wh.a"]);
    let mut tree = empty();
    assert!(add_root(&mut tree, &tar[..]).unwrap());
    assert_eq!(leaves(&tree, Tree::ROOT), [".wh.a", "a"]);
    for length in (0..tar.len() - 512).step_by(128) {
        match add_root(&mut empty(), &tar[..length]) {
            Ok(has_end_mark) => assert!(!has_end_mark, "{length}"),
            Err(refusal) => {
                assert!(refusal.to_string().contains("cut short"), "{length}: {refusal}")
            }
        }
    }
}
