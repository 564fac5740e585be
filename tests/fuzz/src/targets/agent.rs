//! What a guest's agent sends its host: the outcome, frames, and archives.

use std::fs;
use std::io::{self, Write};

use rekindle_agent::job::Outcome;
use rekindle_agent::protocol::{self, DataReader, DataWriter, Ended, Kind, Reply};
use rekindle_agent::unpack::{Rules, unpack};
use tar::{EntryType, Header};

use crate::Parser;

const BLOCK: usize = 512;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: outcome, seeds: outcome_seeds },
    Parser { run: frames, seeds: frame_seeds },
    Parser { run: archive, seeds: archive_seeds },
];

fn outcome(data: &[u8]) -> bool {
    let Some(outcome) = Outcome::read(data) else { return false };
    assert!(outcome.ended.error.iter().all(|line| !line.to_string().contains(char::is_control)));
    assert_eq!(Outcome::read(&outcome.encode().unwrap()[..]), Some(outcome));
    true
}

fn outcome_seeds() -> Vec<Vec<u8>> {
    let outcome = Outcome { ended: Ended::failure(127, "absent"), is_flushing: true };
    vec![outcome.encode().unwrap()[..128].to_vec()]
}

fn frames(mut data: &[u8]) -> bool {
    let copied = protocol::receive::<Reply>(&mut data)
        .and_then(|_| io::copy(&mut DataReader::new(data), &mut io::sink()));
    let is_shown_safely = |why: &io::Error| !why.to_string().contains(char::is_control);
    assert!(copied.as_ref().map_or_else(is_shown_safely, |count| *count <= data.len() as u64));
    copied.is_ok()
}

fn frame_seeds() -> Vec<Vec<u8>> {
    let mut seed = Vec::new();
    protocol::send(&mut seed, &Reply::Started { process: Some(7) }).unwrap();
    let mut writer = DataWriter { to: &mut seed, kind: Kind::Output };
    writer.write_all(b"data").and_then(|()| writer.finish()).unwrap();
    vec![seed]
}

/// Whatever it holds, nothing appears beside its top entry.
fn archive(data: &[u8]) -> bool {
    let mut data = data.to_vec();
    for block in data.chunks_exact_mut(BLOCK).filter(|block| block[257..262] == *b"ustar") {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("target");
    fs::create_dir(&target).unwrap();
    let rules = Rules { replaces: true, ..Rules::default() };
    let is_accepted = unpack(&data[..], &target, Some("top".as_ref()), rules).is_ok();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert!(fs::read_dir(target).unwrap().all(|entry| entry.unwrap().file_name() == "top"));
    is_accepted
}

fn archive_seeds() -> Vec<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, target) in [
        (EntryType::Directory, "top", ""),
        (EntryType::Symlink, "top/up", ".."),
        (EntryType::Regular, "top/uq/file", ""),
        (EntryType::Link, "top/twin", "top/uq/file"),
    ] {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(0);
        header.set_link_name_literal(target).unwrap();
        builder.append_data(&mut header, name, io::empty()).unwrap();
    }
    vec![builder.into_inner().unwrap()]
}
