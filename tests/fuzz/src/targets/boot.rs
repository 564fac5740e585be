//! What a tenant's disk and kernel pass through on their way to a boot: the search for boot files,
//! their unpacking, the recovery VM's job, and the kernel's headers and relocations.

use std::fs;
use std::process::Command;
use std::rc::Rc;

use rekindle_boot::{Disk, Volume, find, unpack_kernel};
use rekindle_handover::{File, Job};
use rekindle_kernel::{Elf, Placement, Relocations, SLOT};

use crate::Parser;
use crate::input::Input;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: kernel, seeds: || vec![small_kernel()] },
    Parser { run: unpack, seeds: unpack_seeds },
    Parser { run: disk, seeds: disk_seeds },
    Parser { run: job, seeds: job_seeds },
];

const ROOM: usize = 64 << 10;
const DISK_SIZE: u64 = 1 << 20;
const LINKED_AT: u64 = 16 << 20;

fn kernel(data: &[u8]) -> bool {
    let Ok(elf) = Elf::parse(&data[..data.len().min(Elf::HEAD_BYTES)]) else { return false };
    assert!(elf.memory.contains(&elf.entry));
    assert!(elf.segments.is_sorted_by_key(|segment| segment.file.start));
    for segment in &elf.segments {
        let end = segment.address + (segment.file.end - segment.file.start);
        assert!(elf.memory.start <= segment.address && end <= elf.memory.end);
        assert!(segment.file.end <= elf.file_end);
    }

    let (limit, mut random) = (512 << 20, fastrand::Rng::with_seed(elf.entry));
    let placed = Placement::random(&elf.memory, limit, || Ok::<_, ()>(random.u64(..))).unwrap();
    assert!(placed.physical_offset == 0 || elf.memory.end + placed.physical_offset <= limit);
    assert!(placed.virtual_offset.is_multiple_of(SLOT));

    let rest = data.get(usize::try_from(elf.file_end).unwrap_or(usize::MAX)..);
    let Some(Ok(relocations)) = rest.map(Relocations::parse) else { return false };
    let mut image = data.to_vec();
    let unmoved = relocations.apply(&mut image, elf.memory.start, 0);
    assert!(image == data, "an offset of zero changes nothing");
    assert_eq!(relocations.apply(&mut image, elf.memory.start, placed.virtual_offset), unmoved);
    unmoved.is_ok()
}

/// One segment of 256 bytes, and a relocation of each kind.
fn small_kernel() -> Vec<u8> {
    let mut file = vec![0; 256];
    file[..6].copy_from_slice(b"\x7fELF\x02\x01");
    let header = [(18, 62), (24, LINKED_AT), (32, 64), (54, 56 | 1 << 16)];
    let segment = [(64, 1), (64 + 24, LINKED_AT), (64 + 32, 256), (64 + 40, 4096)];
    for (at, value) in header.into_iter().chain(segment) {
        file[at..][..4].copy_from_slice(&(value as u32).to_le_bytes());
    }
    let place = |at: u32| 0x8000_0000 + LINKED_AT as u32 + at;
    file.extend([0, place(200), 0, place(208), 0, place(212)].map(u32::to_le_bytes).concat());
    file
}

/// What fits gives the same bytes in exactly its own room, and is refused in less.
fn unpack(data: &[u8]) -> bool {
    let mut room = vec![0; ROOM];
    let Ok(size) = unpack_kernel(data, &mut room) else { return false };
    let mut exact = vec![0; size];
    if unpack_kernel(data, &mut exact).is_ok() {
        assert!(exact == room[..size]);
    }
    assert!(unpack_kernel(data, &mut exact[1..]).is_err());
    true
}

/// Runs `script` in a folder that holds `kernel`, and returns the file `out`.
pub(super) fn made_by(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernel"), small_kernel()).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(&folder).env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    let made = shell.output().unwrap();
    assert!(made.status.success(), "{made:?}");
    fs::read(folder.path().join("out")).unwrap()
}

fn unpack_seeds() -> Vec<Vec<u8>> {
    let packers =
        ["cat", "gzip -c", "lz4 -lc", "zstd -c", "xz -c --check=crc32 --x86 --lzma2=dict=4k"];
    let mut seeds = Vec::from(packers.map(|packer| made_by(&format!("{packer} kernel >out"))));
    let mut bzimage = vec![0; 1024];
    bzimage[0x1f1] = 1;
    bzimage[0x202..0x206].copy_from_slice(b"HdrS");
    bzimage[0x24c..0x250].copy_from_slice(&(seeds[2].len() as u32).to_le_bytes());
    seeds.push([&bzimage[..], &seeds[2]].concat());
    seeds
}

/// Its first bytes; the rest are zeros.
struct SparseDisk(Vec<u8>);

impl Disk for SparseDisk {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        if offset.saturating_add(bytes.len() as u64) > DISK_SIZE {
            return Err("it ends before that".to_owned());
        }
        let stored = Input(self.0.get(offset as usize..).unwrap_or_default()).bytes(bytes.len());
        let (known, zeros) = bytes.split_at_mut(stored.len());
        known.copy_from_slice(stored);
        zeros.fill(0);
        Ok(())
    }
}

/// The recovery VM reads what the publisher found, in the partition that it names.
fn disk(data: &[u8]) -> bool {
    let disk: Rc<dyn Disk> = Rc::new(SparseDisk(data.to_vec()));
    let Ok(found) = find(&disk) else { return false };
    let Some(kernel) = found.kernel else { return false };
    let volume = Volume::open(disk, found.partition).unwrap();
    [kernel].into_iter().chain(found.initrd).all(|path| {
        let mut room = vec![0; ROOM];
        let (whole, size) = (volume.read(&path, ROOM), volume.read_into(&path, &mut room));
        let (Ok(whole), Ok(size)) = (whole, size) else { return false };
        assert!(whole == room[..size]);
        true
    })
}

fn disk_seeds() -> Vec<Vec<u8>> {
    let seed = |(features, is_partitioned): (&str, bool)| {
        let mut disk = made_by(&format!(
            "mkdir -p root/boot root/etc/kernel; cp kernel root/boot/vmlinuz-1.2; cd root
             echo i >boot/initrd.img-1.2; echo quiet >etc/kernel/cmdline; touch etc/os-release
             ln -s boot/vmlinuz-1.2 vmlinuz; cd ..
             mke2fs -qt ext4 -b 1024 -I 128 -N 24 -d root \
                 -O ^has_journal,^resize_inode,^metadata_csum,^flex_bg{features} out 60"
        ));
        disk.truncate(disk.iter().rposition(|&byte| byte != 0).unwrap() + 1);
        let mut table = vec![0; if is_partitioned { 1536 } else { 0 }];
        if is_partitioned {
            table[512..520].copy_from_slice(b"EFI PART");
            for (at, value) in
                [(512 + 72, 2), (512 + 80, 2), (512 + 84, 128), (1024, 1), (1024 + 32, 3)]
            {
                table[at] = value;
            }
        }
        [table, disk].concat()
    };
    [("", false), (",^extent,^64bit", false), ("", true)].map(seed).into()
}

fn job(data: &[u8]) -> bool {
    let Some(job) = Job::decode(data) else { return false };
    job.encode().inspect(|encoded| assert_eq!(Job::decode(encoded), Some(job))).is_some()
}

fn job_seeds() -> Vec<Vec<u8>> {
    let file = File { path: "/boot/vmlinuz", size: 1 << 24 };
    vec![
        Job { partition: Some(1), kernel: file, initrd: Some(file) }.encode().unwrap()[..64].into(),
    ]
}
