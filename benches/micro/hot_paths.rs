//! Criterion benches of what every read, repair and publish spends its time in.

use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rekindle_disk::os::HostFile;
use rekindle_disk::overlay::{Binding, Overlay};
use rekindle_disk::verified::VerifiedDisk;
use rekindle_disk::{Buffered, ImageFiles, Op};
use rekindle_format::*;

/// One leaf covers it, so its tree is that one hash block.
const BLOCKS: usize = FANOUT as usize;

fn blocks() -> Vec<Block> {
    let file = tempfile::NamedTempFile::new().unwrap();
    rekindle_e2e::image::mixed(file.path(), 4 * FANOUT * BLOCK_BYTES, 1);
    let bytes = std::fs::read(file.path()).unwrap();
    let full = bytes.as_chunks().0.iter().filter(|block| !is_zero(*block));
    full.cycle().take(BLOCKS).copied().collect()
}

fn hashing(criterion: &mut Criterion) {
    let blocks = blocks();
    let mut digests = [Digest::ZERO_BLOCK; BLOCKS];
    let mut group = criterion.benchmark_group("hash");
    group.throughput(Throughput::Bytes(FANOUT * BLOCK_BYTES));
    for method in HashMethod::all() {
        let blocks = Vec::from_iter(&blocks);
        group.bench_function(method.name, |bench| {
            bench.iter(|| method.hash(black_box(&blocks), &mut digests))
        });
    }
    group.bench_function("chosen", |bench| {
        bench.iter(|| hash_blocks(black_box(&blocks).iter().enumerate(), &mut digests))
    });
}

fn frames(criterion: &mut Criterion) {
    let blocks = blocks();
    let dictionary = Dictionary::train(&blocks, 32 << 10);
    let mut compressor = Compressor::new(3, dictionary.as_ref()).unwrap();
    let mut decompressor = Decompressor::new(dictionary.as_ref()).unwrap();
    let mut pack = || Vec::from_iter(blocks.iter().map(|block| compressor.frame(block).unwrap()));
    let frames = pack();
    let mut block = [0; BLOCK_SIZE];
    let mut group = criterion.benchmark_group("frames");
    group.throughput(Throughput::Bytes(FANOUT * BLOCK_BYTES));
    group.bench_function("pack", |bench| bench.iter(&mut pack));
    group.bench_function("unpack", |bench| {
        bench.iter(|| assert!(frames.iter().all(|frame| decompressor.unpack(frame, &mut block))));
    });
}

fn file(bytes: &[u8]) -> Arc<HostFile> {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    Arc::new(HostFile::new(file))
}

/// From the request to the guest's buffer, with the disk file in the page cache.
fn requests(criterion: &mut Criterion) {
    let blocks = blocks();
    let mut leaf = HashBlock::default();
    let size = FANOUT * BLOCK_BYTES;
    blocks.iter().enumerate().for_each(|(slot, block)| leaf.set(slot, Digest::of(block)));
    let files = ImageFiles { disk: file(blocks.as_flattened()), tree: file(&leaf.0) };
    let root_hash = Digest::of(&leaf.0);
    let binding = Binding {
        root_hash,
        image_size: size,
        name: "bench".parse().unwrap(),
        version: 1,
        release: None,
    };
    let overlay = Overlay::create(file(&[]), binding, size, [0; 16], false).unwrap();
    rekindle_disk::os::allow_io_uring();
    let mut reader = VerifiedDisk::new(
        Geometry::new(size).unwrap(),
        root_hash,
        files,
        Some(overlay),
        Duration::from_secs(1),
    );

    let mut group = criterion.benchmark_group("requests");
    // Writes come last, since the overlay then serves the reads.
    for (name, count, len) in [
        ("read 4K", 1, 4096),
        ("read 16 x 4K", 16, 4096),
        ("read 128K", 1, 128 << 10),
        ("write 4K", 1, 4096),
    ] {
        let request = |number: u64| {
            let offset = number * 7 * BLOCK_BYTES;
            let op = if name.starts_with("read") {
                Op::Read { offset, len }
            } else {
                Op::Write { offset, len }
            };
            (Buffered(op, vec![1; len as usize]), Ok(()))
        };
        let mut waiting = Vec::from_iter((0..count).map(request));
        let mut done = Vec::new();
        group.throughput(Throughput::Bytes(count * len)).bench_function(name, |bench| {
            bench.iter(|| {
                let now = Instant::now();
                waiting.drain(..).for_each(|(request, _)| reader.enqueue(now, request, &mut done));
                reader.commit(now, &mut done);
                assert_eq!(done.iter().filter(|(_, result)| result.is_ok()).count() as u64, count);
                std::mem::swap(&mut waiting, &mut done);
            });
        });
    }
}

criterion_group!(benches, hashing, frames, requests);
criterion_main!(benches);
