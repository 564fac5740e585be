//! Tar's dialects, and compression.

use tar::{Builder, EntryType, Header};

use crate::common::{Publisher, noise};

const PACKERS: [&str; 5] = ["gzip -1", "zstd -1", "xz -0", "bzip2 -1", "lz4 -1"];

/// Has published the folder `root`. Its sparse file has more parts than any header has room for.
fn with_root() -> Publisher {
    let publisher = Publisher::new();
    let parts = (0..60).flat_map(|seed| [vec![0; 20_000], noise(100, seed)]);
    publisher.write("root/var/log", parts.chain([vec![0; 50_000]]).collect::<Vec<_>>().concat());
    publisher.write("root/etc/motd", "hello");
    publisher.shell(
        "fallocate -d root/var/log; truncate -s 5G root/var/hole
         find root -exec touch -d @1700000000 {} +",
    );
    publisher.report("root");
    publisher
}

fn tar(flags: &str) -> String {
    format!("tar -C root -S {flags} -c etc var")
}

/// Changes the header of the member `name`.
fn edit(archive: &mut [u8], name: &str, change: impl FnOnce(&mut [u8; 512])) {
    let is_named = |block: &&mut [u8; 512]| block.starts_with(format!("{name}\0").as_bytes());
    let block = archive.as_chunks_mut().0.iter_mut().find(is_named).unwrap();
    change(block);
    let mut header = Header::from_byte_slice(block).clone();
    header.set_cksum();
    *block = *header.as_bytes();
}

#[test]
fn sparse_files_of_each_dialect_keep_their_content() {
    let publisher = with_root();
    for flags in [
        "--format=gnu",
        "--format=oldgnu",
        "--format=pax --sparse-version=0.0",
        "--format=pax --sparse-version=0.1",
        "--format=pax --sparse-version=1.0",
    ] {
        publisher.assert_twin(&format!("{} >out", tar(flags)));
        assert!(publisher.read("out").len() < 500_000, "{flags} stored the holes");
    }

    // star has GNU's blocks after a header of its own.
    publisher.shell(&format!("{} >gnu", tar("--format=gnu")));
    let mut archive = publisher.read("gnu");
    edit(&mut archive, "var/log", |header| {
        let gnu = *header;
        header[257..265].copy_from_slice(b"ustar\x0000");
        header[345..].fill(0);
        header[355] = gnu[482];
        header[356..452].copy_from_slice(&gnu[386..482]);
        header[452..464].copy_from_slice(&gnu[483..495]);
    });
    publisher.write("star", archive);
    publisher.assert_twin("cp star out");
}

#[test]
fn a_sparse_map_that_does_not_add_up_is_refused() {
    let publisher = Publisher::new();
    let endless = format!("2000000\n{}", "0\n".repeat(4_000_000));
    for (key, value, data, words) in [
        ("map", "0,2,1,2", "abcd", "damaged"),
        ("map", "0,2,99,2", "abcd", "damaged"),
        ("map", "0,2", "abcd", "damaged"),
        ("map", "0,2,4", "abcd", "damaged"),
        ("major", "2", "", "unknown sparse format"),
        ("major", "1", &"9".repeat(1024), "damaged"),
        ("major", "1", &endless, "more than 1,048,576 parts"),
    ] {
        let mut builder = Builder::new(Vec::new());
        let key = format!("GNU.sparse.{key}");
        let records = [("GNU.sparse.size", &b"100"[..]), (&key, value.as_bytes())];
        builder.append_pax_extensions(records).unwrap();
        let mut header = Header::new_ustar();
        header.set_size(data.len() as u64);
        builder.append_data(&mut header, "file", data.as_bytes()).unwrap();
        publisher.write("source", builder.into_inner().unwrap());
        publisher.refusal(|_| {}, words);
    }
}

#[test]
fn old_type_flags_are_read_as_gnu_tar_reads_them() {
    let publisher = with_root();
    publisher.assert_twin(&format!("{} >out", tar("--format=gnu -g snapshot -V label")));
    publisher.shell(&format!("{} >gnu", tar("--format=gnu")));
    for (name, flag) in [("etc/", b'0'), ("etc/", 0), ("etc/motd", b'7'), ("etc/motd", b'Z')] {
        let mut archive = publisher.read("gnu");
        edit(&mut archive, name, |header| header[156] = flag);
        publisher.write("old", archive);
        publisher.assert_twin("cp old out");
    }
    let mut archive = publisher.read("gnu");
    edit(&mut archive, "etc/motd", |header| header[156] = b'M');
    publisher.write("source", archive);
    publisher.refusal(|_| {}, "in another archive or volume");

    publisher.shell(&format!("{} >pax", tar("--format=pax --pax-option=exthdr.name=%f.x")));
    let mut archive = publisher.read("pax");
    edit(&mut archive, "log.x", |header| header[156] = b'X');
    publisher.write("solaris", archive);
    publisher.assert_twin("cp solaris out");
    let global = "--format=pax --mtime=@5 --pax-option=mtime=1700000000";
    publisher.assert_twin(&format!("{} >out", tar(global)));
}

#[test]
fn a_missing_end_mark_counts_only_where_a_write_may_have_failed() {
    let publisher = Publisher::new();
    let mut builder = Builder::new(Vec::new());
    for number in 0..24 {
        let mut header = Header::new_ustar();
        header.set_entry_type(EntryType::Fifo);
        header.set_size(0);
        builder.append_data(&mut header, number.to_string(), &[][..]).unwrap();
    }
    publisher.write("whole", builder.into_inner().unwrap());
    publisher.shell("head -c 1536 whole >three; head -c 1024 /dev/zero | cat three - >marked");
    assert_eq!(publisher.report("marked").warnings, [""; 0]);
    assert!(publisher.assert_twin("cp three out").warnings[0].contains("no end mark"));
    for length in [1600, 4096, 10240] {
        publisher.assert_refused(&format!("head -c {length} whole >out"), "cut short");
    }
    let wiped = "cp whole out; dd if=/dev/zero of=out seek=3 count=1 conv=notrunc";
    publisher.assert_refused(wiped, "a tar header is damaged");
}

#[test]
fn streams_may_follow_each_other_and_be_padded_but_not_cut() {
    let publisher = Publisher::new();
    publisher.write("raw", noise(200_000, 1));
    publisher.report("raw");
    for packer in PACKERS {
        publisher.shell(&format!(
            "(head -c 5000 raw | {packer}; : | {packer}; tail -c +5001 raw | {packer}) >packed"
        ));
        publisher.assert_twin("cp packed out");
        let padded = publisher.assert_twin("cp packed out; truncate -s %10240 out");
        assert_eq!(padded.warnings, [""; 0]);
        for cut in [1, 4, 8, 9, 1000] {
            publisher.assert_refused(&format!("head -c -{cut} packed >out"), "cannot unpack");
        }
        let signed = "echo '# a signature' | cat packed - >out";
        if packer.contains("zip") {
            assert!(publisher.assert_twin(signed).warnings[0].contains("were ignored"));
        } else {
            publisher.assert_refused(signed, "other data follows");
        }
    }
    publisher.assert_twin("pzstd -q <raw >out");
    publisher.assert_refused("(gzip <raw; xz -0 <raw) >out", "other data follows");
}
