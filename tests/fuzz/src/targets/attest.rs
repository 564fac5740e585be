//! What an attester gets from a guest and a tenant, and what a verifier gets from a host.

use rekindle_attest::{EventLog, Evidence, GuestCommand, HostKey, Policy, verify};
use rekindle_format::{Digest, FileList, SecretKey};
use rekindle_witness::{NamedFile, Question, message};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: question, seeds: question_seeds },
    Parser { run: event_log, seeds: || vec![EventLog::default().encode()] },
    Parser { run: evidence, seeds: || vec![EVIDENCE.into()] },
    Parser {
        run: |data| str::from_utf8(data).is_ok_and(|it| policy(it).is_ok()),
        seeds: || vec![POLICY.into()],
    },
    Parser { run: files, seeds: || vec![FileList([Digest::ZERO_BLOCK].into()).encode()] },
];

const POLICY: &str =
    "image = 'web'\nsigners = ['a']\nmin_version = 2\n[run]\ndigests = []\n[host.pcrs]\n";
const EVIDENCE: &str = r#"rekindle-evidence 1
{"vm":{"quote":{"key":"BAAA","message":"/1RDR4AY","signature":"ABgACwABAQABAQ=="},"event_log":"",
"measurements":"","manifest":null,"files":"","patches":[],"permits":[],"named":null},
"host":{"quote":{"key":"","message":"","signature":""},"pcrs":{}}}"#;

fn key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

fn policy(text: &str) -> Result<Policy, String> {
    Policy::parse(text, |_| Ok(key().public()))
}

fn question(data: &[u8]) -> bool {
    match GuestCommand::parse(data) {
        GuestCommand::Question(Question::Agent, body) => {
            const SIGNED: u8 = 14;
            assert_ne!(HostKey(key()).answer(body, || false)[0], SIGNED);
        }
        GuestCommand::Question(_, body) => {
            assert!(
                NamedFile::decode(body).map(|it| it.encode().len()).sum::<usize>() <= body.len()
            );
        }
        GuestCommand::Refused(_) => return false,
        _ => {}
    }
    true
}

fn question_seeds() -> Vec<Vec<u8>> {
    let strings = |parts: [&[u8]; 2]| {
        parts.map(|it| [&(it.len() as u32).to_be_bytes(), it].concat()).concat()
    };
    let sign = strings([&strings([b"ssh-ed25519", &key().public().to_bytes()]), &[1; 32]]);
    let extend = [&b"\0\0\0\x0a\0\0\0\0\0\0\0\x01\0\x0b"[..], &[7; 32]].concat();
    vec![
        message(Question::Agent as u32, &[&[13], &sign[..]].concat()),
        message(Question::Names as u32, &NamedFile { sha256: [1; 32], name: "/a".into() }.encode()),
        message(0x182, &extend),
    ]
}

fn event_log(data: &[u8]) -> bool {
    EventLog::decode(data).inspect(|log| assert_eq!(log.encode(), data)).is_some()
}

fn evidence(data: &[u8]) -> bool {
    let Ok(evidence) = Evidence::decode(data) else { return false };
    assert_eq!(Evidence::decode(&evidence.encode()).as_ref(), Ok(&evidence));
    assert!(!evidence.files(&Digest::ZERO_BLOCK).is_empty());
    assert!(verify(&policy(POLICY).unwrap(), &evidence, &Digest::ZERO_BLOCK, 0).is_err());
    true
}

fn files(data: &[u8]) -> bool {
    let Ok(list) = FileList::decode(data) else { return false };
    assert_eq!(FileList::decode(&list.encode()).ok(), Some(list));
    true
}
