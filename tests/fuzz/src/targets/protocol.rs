//! The daemon's protocol: its bytes, a daemon under any client, and a client under any daemon.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rekindle_disk::config::Period;
use rekindle_disk::healer::{Goal, Healer, HealerSettings, Step};
use rekindle_disk::protocol::{
    Checkpoint, ClientMessage, Connection, Control, Message, OpenRequest, Opened, Pass, Purpose,
    Refusal, ReleaseName, Request, Response, Scope, StagingStatus, Traffic,
};
use rekindle_disk::repairer::{
    BlockStore, DiskId, Journal, LocalDisk, OtherDisks, Repairer, RepairerParts, Requester,
};
use rekindle_disk::verified::VerifiedDisk;
use rekindle_disk::{Buffered, ImageFiles, Op};
use rekindle_format::{
    BLOCK_BYTES, BLOCK_SIZE, Block, Compressor, Digest, FANOUT, Geometry, Packer, Packs, Slots,
    Stream,
};

use crate::Parser;
use crate::input::Input;
use crate::stand_ins::{Pack, Sparse};

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: bytes, seeds: bytes_seeds },
    Parser { run: any_client, seeds: || vec![[vec![0; 4], encode(requests())].concat()] },
    Parser { run: any_daemon, seeds: || vec![[vec![0; 4], encode(responses())].concat()] },
];

const GREETING: &[u8] = b"rekindle-daemon\0\x01\0\0\0";

/// The messages that `bytes` start with, and whether nothing is wrong after them.
fn decode(mut bytes: &[u8]) -> (Vec<Message>, bool) {
    let mut messages = Vec::new();
    loop {
        match Message::decode(bytes) {
            Ok(Some((message, length))) => {
                messages.push(message);
                bytes = &bytes[length..];
            }
            end => return (messages, end.is_ok()),
        }
    }
}

fn encode(messages: impl IntoIterator<Item = Message>) -> Vec<u8> {
    messages.into_iter().flat_map(|message| message.encode().unwrap()).collect()
}

/// Messages survive a round trip, and a connection finds the same ones however they arrive.
fn bytes(data: &[u8]) -> bool {
    let mut input = Input(data);
    let piece = usize::from(input.u8()).max(data.len() / 16).max(1);
    let (expected, sound) = input.0.strip_prefix(GREETING).map(decode).unwrap_or_default();
    assert_eq!(decode(&encode(expected.clone())), (expected.clone(), true));

    let (mut theirs, ours) = UnixStream::pair().unwrap();
    let (mut connection, mut found) = (Connection::new(ours.into()), Vec::new());
    let outcome = input.0.chunks(piece).try_for_each(|piece| {
        theirs.write_all(piece).unwrap();
        while connection.fill()? {
            while let Some(message) = connection.take()? {
                found.push(message);
            }
        }
        std::io::Result::Ok(())
    });
    assert_eq!(found, expected);
    assert_eq!(outcome.is_ok(), sound || input.0.len() < GREETING.len());
    sound
}

fn bytes_seeds() -> Vec<Vec<u8>> {
    let (name, root_hash) = ("web".parse().unwrap(), Digest::of(b""));
    let controls = [
        Control::Open(OpenRequest {
            is_drive: true,
            is_lazy: false,
            takes_lenders: true,
            takes_pool: true,
            overwrite: true,
            stream: None,
            image: "web:3".parse().unwrap(),
            purpose: Purpose::Start,
            domain: Some("tenant".into()),
            origins: vec!["repo".into()],
            disk: Some("disk".into()),
            root_hash: Some(root_hash),
            fresh: true,
            timeout: Period::seconds(90),
        }),
        Control::Opened(Opened {
            release: None,
            disks: Vec::new(),
            ancestors: Vec::new(),
            kind: Default::default(),
            streams: Vec::new(),
            base: None,
            lenders: vec![0, 1],
            has_pool: true,
            overlay_limits: Default::default(),
            name,
            version: 3,
            domain: "a".into(),
            size: 9,
            root_hash,
            disk: "d".into(),
            process: Some(Default::default()),
            boot: None,
        }),
        Control::Refused(Refusal::trust("no")),
        Control::Staging {
            jobs: vec![StagingStatus::queued(
                ReleaseName { domain: "a".into(), name: "web".parse().unwrap(), version: 3 },
                Some(Default::default()),
                None,
            )],
        },
        Control::Reloaded(Default::default()),
        Control::Status(Default::default()),
        Control::GetTraffic,
        Control::Traffic(Traffic::default()),
    ];
    let messages = controls.map(Message::from).into_iter().chain(requests()).chain(responses());
    messages.map(|message| [&[7], GREETING, &encode([message])].concat()).collect()
}

/// Two levels of tree, equal blocks, a span of zeros and a last block that is not whole.
struct Image {
    geometry: Geometry,
    stream: Stream,
    pack: Vec<u8>,
}

const STORED: [u64; 6] = [0, 1, 2, 5, 256, 258];

fn block(number: u64) -> Block {
    let mut block = [0; BLOCK_SIZE];
    block[..100].fill(if STORED.contains(&number) { 1 + (number % 5) as u8 } else { 0 });
    block
}

static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let (geometry, mut pack) = (Geometry::new(258 * BLOCK_BYTES + 100).unwrap(), Pack::default());
    let mut packer = Packer::new(geometry.clone(), &mut pack);
    for number in STORED {
        let frame = || Compressor::new(1, None)?.frame(&block(number));
        packer.add(number, Digest::of(&block(number)), frame).unwrap();
    }
    Image { geometry, stream: packer.finish(None).unwrap(), pack: pack.0 }
});

struct Alone;

impl OtherDisks for Alone {
    fn exists(&self, id: DiskId) -> bool {
        id.is_multiple_of(2)
    }

    fn open(&self, _id: DiskId) -> Option<LocalDisk> {
        None
    }
}

impl Journal for Alone {
    fn recall(&mut self) -> Checkpoint {
        Checkpoint::default()
    }

    fn record(&mut self, _checkpoint: Checkpoint) -> std::io::Result<()> {
        Ok(())
    }
}

/// The daemon's side for one disk, whose files all start with `junk`.
struct Daemon {
    repairer: Repairer,
    disk: Arc<Sparse>,
    now: Instant,
}

impl Daemon {
    fn new(junk: &[u8]) -> Self {
        let [disk, cache, catalog, tree, index] = [(); 5].map(|()| Arc::new(Sparse::holding(junk)));
        let pack = rekindle_format::Pack::new(Digest::of(b""), IMAGE.pack.len() as u64);
        let own = LocalDisk { disk: disk.clone(), cache };
        let parts = RepairerParts {
            account: None,
            budget: Default::default(),
            waker: std::task::Waker::noop().clone(),
            stream: IMAGE.stream.clone(),
            packs: Packs(vec![pack]),
            origins: vec![("origin".into(), Default::default())],
            tree,
            index,
            relatives: None,
            cipher: None,
            store: BlockStore::new(catalog, 1, own, Arc::new(Alone)),
            journal: Box::new(Alone),
            seed: 0,
        };
        Self { repairer: Repairer::new(parts).unwrap(), disk, now: Instant::now() }
    }

    fn fetch_all(&mut self) {
        while let Some(fetch) = self.repairer.next_fetch(self.now) {
            let bytes = &IMAGE.pack[fetch.range.start as usize..fetch.range.end as usize];
            self.repairer.received(self.now, fetch.id, bytes);
            self.repairer.ended(self.now, fetch.id, Ok(()));
        }
    }

    fn response(&mut self, request: Request) -> Response {
        self.repairer.submit(self.now, Requester { client: 1, request_id: 0 }, request);
        self.fetch_all();
        self.repairer.responses.pop().expect("an honest origin leaves no ask open").1
    }
}

/// Whatever one client asks, another gets the right bytes, and the disk ends up right.
fn any_client(data: &[u8]) -> bool {
    let mut input = Input(data);
    let (fetch_after, junk_len) = (input.u16(), input.u16());
    let mut daemon = Daemon::new(input.bytes(junk_len.into()));
    let (messages, sound) = decode(input.0);
    for (turn, message) in messages.into_iter().take(32).enumerate() {
        let requester = |request_id| Requester { client: 0, request_id };
        match message {
            Message::ClientMessage(ClientMessage::Request(request_id, request)) => {
                daemon.repairer.submit(daemon.now, requester(request_id), request);
            }
            Message::ClientMessage(ClientMessage::Cancel(request_id)) => {
                daemon.repairer.cancel(requester(request_id))
            }
            _ => daemon.repairer.disconnect(0),
        }
        if fetch_after >> (turn % 16) & 1 == 1 {
            daemon.fetch_all();
        }
    }
    daemon.fetch_all();
    for number in STORED {
        let (span, slots) = (number / FANOUT, Slots::one((number % FANOUT) as usize));
        assert!(
            daemon.response(Request::Blocks { span, slots })
                == Response::Data(block(number).into())
        );
        assert_eq!(daemon.disk.sector(number * BLOCK_BYTES)[..100], block(number)[..100]);
    }
    sound
}

fn requests() -> Vec<Message> {
    let (span, slots) = (0, Slots::range(0..8));
    let requests = [
        Request::Recall,
        Request::Record(Checkpoint::default()),
        Request::Hashes { span: 2, urgent: false },
        Request::Survey { span, wrong: slots, stray: Slots::one(0) },
        Request::Repair { span, slots, scope: Scope::Remote },
        Request::Blocks { span, slots },
        Request::Record(Checkpoint { pass: Pass::Whole, span }),
    ];
    let requests = (0..)
        .zip(requests)
        .map(|(request_id, request)| ClientMessage::Request(request_id, request));
    requests.chain([ClientMessage::Cancel(5)]).map(Message::ClientMessage).collect()
}

/// Whatever the daemon says, a read gets the right bytes or an error, and the healer goes on or
/// ends. A message's id picks an open request, and one that is no response stands for the true one.
fn any_daemon(data: &[u8]) -> bool {
    let mut input = Input(data);
    let [first, blocks, goal, rate] = input.array().map(u64::from);
    let (mut daemon, Image { geometry, stream, .. }) = (Daemon::new(&[]), &*IMAGE);
    let files = ImageFiles { disk: daemon.disk.clone(), tree: Arc::new(Sparse::default()) };
    let (now, timeout) = (daemon.now, Duration::from_secs(1));
    let mut reader =
        VerifiedDisk::new(geometry.clone(), stream.root_hash, files.clone(), None, timeout);
    let goal = [Goal::Resume, Goal::Heal, Goal::Check][goal as usize % 3];
    let settings = HealerSettings { rate: (rate > 0).then_some(rate), timeout: None };
    let mut healer = Healer::new(now, geometry.clone(), stream.root_hash, files, goal, settings);

    let numbers = first..first + 1 + blocks % 8;
    let expected = Vec::from_iter(numbers.clone().flat_map(block));
    let op = Op::Read { offset: numbers.start * BLOCK_BYTES, len: expected.len() as u64 };
    let (mut done, mut open) = (Vec::new(), Vec::new());
    reader.submit(now, Buffered(op, vec![0xee; expected.len()]), &mut done);
    let (messages, sound) = decode(input.0);
    for message in messages.into_iter().take(32) {
        assert!((0..100).any(|_| healer.step(now, false) != Step::Again), "the healer spins");
        for (is_healer, outbox) in [(false, &mut reader.outbox), (true, &mut healer.outbox)] {
            open.extend(outbox.drain(..).filter_map(|outgoing| match outgoing {
                ClientMessage::Request(request_id, request) => {
                    Some((is_healer, request_id, request))
                }
                ClientMessage::Cancel(_) => None,
            }));
        }
        let ((is_healer, request_id, _), response) = match message {
            _ if open.is_empty() => break,
            // Left open, it can be answered twice.
            Message::Response(choice, response) => (open[choice as usize % open.len()], response),
            _ => (open[0], daemon.response(open.remove(0).2)),
        };
        match is_healer {
            true => healer.handle_response(now, request_id, response),
            false => reader.handle_response(now, request_id, response, &mut done),
        }
        assert!(healer.progress().checked_blocks <= geometry.blocks());
    }
    reader.tick(now + timeout, &mut done);
    let [(read, outcome)] = &done[..] else { panic!("a read ends once, by its deadline") };
    assert!(outcome.is_err() || read.1 == expected);
    sound
}

fn responses() -> Vec<Message> {
    let responses = [
        Response::Waiting("away".into()),
        Response::Unstored("full".into()),
        Response::Checkpoint(Checkpoint { pass: Pass::Copy, span: 1 }),
        Response::Repaired { repaired: 1, left: 2, failure: Some("lost".into()) },
        Response::Data(block(0).into()),
        Response::Done,
        Response::Failed("no".into()),
    ];
    let truth = Message::ClientMessage(ClientMessage::Cancel(0));
    let with_truth = |response| [truth.clone(), truth.clone(), Message::Response(1, response)];
    responses.into_iter().flat_map(with_truth).collect()
}
