//! The readers of layers and of image archives, and the ext4 writer behind them.

use std::fs::File;
use std::io::Write;

use rekindle_build::container::{Image, add_layer, is_tar};
use rekindle_build::ext4::Tree;
use rekindle_format::Digest;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: layer, seeds: || vec![sample_layer()] },
    Parser { run: archive, seeds: archives },
];

fn memory_file() -> File {
    memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap().into()
}

/// Repairs the checksum of each record that has a header's magic.
fn with_checksums(data: &[u8]) -> Vec<u8> {
    let mut data = data.to_vec();
    for record in data.chunks_exact_mut(512).filter(|record| record[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(record).clone();
        header.set_cksum();
        record.copy_from_slice(header.as_bytes());
        assert!(is_tar(record));
    }
    data
}

fn layer(data: &[u8]) -> bool {
    let (tar, mut tree) = (with_checksums(data), Tree::new(memory_file()));
    // The second time, its whiteouts have something to hide.
    let accepted = (0..2).all(|_| add_layer(&mut tree, &tar[..]).is_ok());
    let size = tree.ample_size();
    tree.write(&memory_file(), size).expect("any tree fits its ample size");
    accepted
}

fn archive(data: &[u8]) -> bool {
    let mut file = memory_file();
    file.write_all(&with_checksums(data)).unwrap();
    let unpacked = Image::in_archive(file, None).and_then(|image| {
        image.map(|image| image.unpack(&mut Tree::new(memory_file()))).transpose()
    });
    assert!(!unpacked.as_ref().is_err_and(|why| why.to_string().contains('\n')));
    matches!(unpacked, Ok(Some(())))
}

fn append(builder: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, data: &[u8]) {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(data.len() as u64);
    header.set_link_name("a/file").unwrap();
    builder.append_data(&mut header, path, data).unwrap();
}

fn sample_layer() -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    append(&mut builder, EntryType::Directory, "a", b"");
    let pax: [(_, &[u8]); 2] = [("mtime", b"1.5"), ("SCHILY.xattr.user.a", b"b")];
    builder.append_pax_extensions(pax).unwrap();
    append(&mut builder, EntryType::Regular, "a/file", b"data");
    let sparse: [(_, &[u8]); 2] = [("GNU.sparse.size", b"9000"), ("GNU.sparse.map", b"0,1,8192,3")];
    builder.append_pax_extensions(sparse).unwrap();
    append(&mut builder, EntryType::Regular, "sparse", b"data");
    append(&mut builder, EntryType::Link, "twin", b"");
    append(&mut builder, EntryType::Symlink, &"long".repeat(30), b"");
    append(&mut builder, EntryType::Char, "device", b"");
    append(&mut builder, EntryType::Regular, "a/.wh..wh..opq", b"");
    builder.into_inner().unwrap()
}

/// One as `docker save` writes it, and one OCI layout.
fn archives() -> Vec<Vec<u8>> {
    let pack = |files: &[(&str, &[u8])]| {
        let mut builder = Builder::new(Vec::new());
        files.iter().for_each(|(path, data)| append(&mut builder, EntryType::Regular, path, data));
        builder.into_inner().unwrap()
    };
    let digest = |data: &[u8]| format!("sha256:{}", Digest::of(data));
    let blob = |data: &[u8]| format!("blobs/sha256/{}", Digest::of(data));
    let describe = |data: &[u8]| json!({ "digest": digest(data), "size": data.len() });
    let bytes = |value: serde_json::Value| value.to_string().into_bytes();

    let layer = pack(&[("file", b"data")]);
    let rootfs = json!({ "diff_ids": [digest(&layer)] });
    let config = bytes(json!({ "os": "linux", "architecture": "amd64", "rootfs": rootfs }));
    let saved = bytes(json!([{ "Config": "config", "RepoTags": ["a:b"], "Layers": ["layer"] }]));
    let manifest = bytes(json!({ "config": describe(&config), "layers": [describe(&layer)] }));
    let index = bytes(json!({ "manifests": [describe(&manifest)] }));
    vec![
        pack(&[("manifest.json", &saved), ("config", &config), ("layer", &layer)]),
        pack(&[
            ("oci-layout", b"{}"),
            ("index.json", &index),
            (&blob(&manifest), &manifest),
            (&blob(&config), &config),
            (&blob(&layer), &layer),
        ]),
    ]
}
