//! Holds the crate against what the usual tools write.

use std::cell::{Cell, RefCell};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::rc::Rc;

use rekindle_boot::{BootFiles, Disk, Error, FileSystemType, Volume, find, unpack_kernel};

/// Runs `script` beside a file `in`, and returns the file `out`.
fn shell(input: &[u8], script: &str) -> Vec<u8> {
    fs::read(run(input, script).path().join("out")).unwrap()
}

fn run(input: &[u8], script: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), input).unwrap();
    let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
    let ran = Command::new("sh").args(["-ec", &script]).current_dir(&folder).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    folder
}

/// The commands of Linux's own build.
const PACKERS: [(&str, &str); 4] = [
    ("gzip", "gzip -9 -c in >out"),
    ("LZ4", "lz4 -l -9 <in >out"),
    ("zstd", "zstd --long=27 <in >out"),
    ("xz", "xz --check=crc32 --x86 --lzma2=dict=32MiB <in >out"),
];

fn kernel(size: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bytes: Vec<_> = (0..100_000).map(|_| rng.u8(0xe4..0xec)).take(size).collect();
    bytes.resize(size, 0);
    bytes[..4].copy_from_slice(b"\x7fELF");
    bytes
}

fn bzimage(packed: &[u8], size: usize) -> Vec<u8> {
    let mut image = vec![0; 1024 + 100];
    image[0x1f1] = 1;
    image[0x202..0x206].copy_from_slice(b"HdrS");
    image[0x248] = 100;
    image[0x24c..0x250].copy_from_slice(&(packed.len() as u32 + 4).to_le_bytes());
    [&image, packed, &(size as u32).to_le_bytes(), b"the code that unpacks"].concat()
}

fn unpack(file: &[u8], room: usize) -> Result<Vec<u8>, Error> {
    let mut room = vec![0; room];
    unpack_kernel(file, &mut room).map(|size| room[..size].to_vec())
}

#[test]
fn each_format_unpacks_into_exactly_enough_room() {
    // More than one of LZ4's blocks.
    let kernel = kernel(9 << 20);
    for (format, script) in PACKERS {
        let packed = shell(&kernel, script);
        for file in [bzimage(&packed, kernel.len()), packed.clone()] {
            assert!(unpack(&file, kernel.len()).as_ref() == Ok(&kernel), "{format}");
            let short = kernel.len() - 1;
            assert_eq!(unpack(&file, short), Err(Error::TooLarge(short)), "{format}");
        }
        let cut = &packed[..packed.len() / 2];
        assert_eq!(unpack(cut, kernel.len()), Err(Error::Damaged(format)));
    }
}

#[test]
fn damage_never_panics() {
    let kernel = kernel(3000);
    let mut rng = fastrand::Rng::with_seed(2);
    for (_, script) in PACKERS {
        let image = bzimage(&shell(&kernel, script), kernel.len());
        let refusals = (0..300).filter(|_| {
            let mut image = image.clone();
            let at = rng.usize(1124..image.len());
            image[at] = rng.u8(..);
            unpack(&image, kernel.len()).is_err()
        });
        assert_ne!(refusals.count(), 0);
    }
}

#[test]
fn what_is_no_kernel_is_refused_and_a_rare_format_is_left_packed() {
    for file in [Vec::new(), b"text".to_vec(), shell(b"text", PACKERS[0].1)] {
        assert_eq!(unpack(&file, 100), Err(Error::NotAKernel));
    }
    let image = bzimage(b"BZh9", 1);
    assert_eq!(unpack(&image, 4096), Ok(image.clone()));
    assert_eq!(unpack(&image[..1126], 4096), Err(Error::Damaged("bzImage")));
}

struct Bytes(Vec<u8>);

impl Disk for Bytes {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        let held = self.0.get(offset as usize..).and_then(|rest| rest.get(..bytes.len()));
        bytes.copy_from_slice(held.ok_or("past the end")?);
        Ok(())
    }
}

/// `fill` runs in the root of the file system.
fn ext4(fill: &str) -> Rc<dyn Disk> {
    let script = format!("mkdir -p r/boot; (cd r; {fill}); mke2fs -qt ext4 -N 10000 -d r out 32M");
    Rc::new(Bytes(shell(&[], &script)))
}

#[test]
fn the_files_of_common_distributions_are_found() {
    let debian = "touch boot/vmlinuz-6.1.0-9 boot/initrd.img-6.1.0-9 boot/vmlinuz-6.1.0-10";
    for (fill, kernel, initrd) in [
        ("touch boot/config", None, None),
        (debian, Some("/boot/vmlinuz-6.1.0-10"), None),
        (
            &format!("{debian}; ln -s boot/vmlinuz-6.1.0-9 vmlinuz"),
            Some("/boot/vmlinuz-6.1.0-9"),
            Some("/boot/initrd.img-6.1.0-9"),
        ),
        (
            "touch boot/vmlinuz-6.8.fc40 boot/initramfs-6.8.fc40.img; ln -s gone vmlinuz",
            Some("/boot/vmlinuz-6.8.fc40"),
            Some("/boot/initramfs-6.8.fc40.img"),
        ),
        (
            "touch boot/vmlinuz-virt boot/initramfs-virt; mkdir vmlinux",
            Some("/boot/vmlinuz-virt"),
            Some("/boot/initramfs-virt"),
        ),
    ] {
        let found = find(&ext4(fill)).unwrap();
        assert_eq!((found.kernel.as_deref(), found.initrd.as_deref()), (kernel, initrd), "{fill}");
    }
    assert_eq!(find(&(Rc::new(Bytes(vec![1; 8192])) as _)), Ok(BootFiles::default()));
}

#[test]
fn boot_and_root_may_be_partitions_of_their_own() {
    let uuid = "01234567-89ab-cdef-0123-456789abcdef";
    let script = format!(
        r"mkdir -p b r/etc/kernel; printf kernel >b/vmlinuz-1; touch r/etc/os-release
        printf '\357\273\277# why\r\nquiet \r\n\r\nro\r\n' >r/etc/kernel/cmdline
        truncate -s 16M out
        printf 'label: gpt\nstart=2048,size=2048\nstart=4096,size=8192\nstart=12288,size=8192,uuid={uuid}' |
            sfdisk -q out
        mke2fs -qFt ext4 -E offset=2097152 -d b out 4M; mke2fs -qFt ext4 -E offset=6291456 -d r out 4M"
    );
    let disk: Rc<dyn Disk> = Rc::new(Bytes(shell(&[], &script)));
    let expected = BootFiles {
        partition: Some(2),
        file_system: Some(FileSystemType::Ext4),
        kernel: Some("/vmlinuz-1".into()),
        initrd: None,
        command_line: Some("quiet ro".into()),
        root_partition: Some(uuid.into()),
    };
    assert_eq!(find(&disk), Ok(expected));
    let volume = Volume::open(disk.clone(), Some(2)).unwrap();
    assert_eq!(volume.read("/vmlinuz-1", 6).unwrap(), b"kernel");
    assert!(volume.read("/vmlinuz-1", 5).unwrap_err().to_string().contains("it has 6 bytes"));
    assert_eq!(Volume::open(disk, Some(4)).err(), Some(Error::NoPartition(4)));
}

/// Each makes `part`, of the folder `r`. XFS cannot be smaller.
const MAKERS: [(&str, &str); 5] = [
    ("ext2", "mke2fs -qt ext2 -d r part 8M"),
    (
        "XFS",
        r#"list() { for f in "$1"/*; do
               if [ -L $f ]; then echo ${f##*/} l--777 0 0 $(readlink $f)
               elif [ -d $f ]; then echo ${f##*/} d--755 0 0; list $f
               else echo ${f##*/} ---644 0 0 $f; fi
           done; echo '$'; }
           (printf 'x\n0 0\nd--755 0 0\n'; list r) >proto; truncate -s 300M part; mkfs.xfs -qp proto part"#,
    ),
    ("btrfs", "truncate -s 128M part; mkfs.btrfs -qr r part"),
    ("FAT16", "mkfs.fat -F 16 -C part 16384; mcopy -si part r/* ::"),
    ("FAT32", "mkfs.fat -F 32 -C part 40000; mcopy -si part r/* ::"),
];

/// The file `out` that a script makes, which may be large and sparse. `flip` is damage to one byte.
struct DiskFile {
    file: fs::File,
    reads: RefCell<Vec<Range<u64>>>,
    flip: Cell<(u64, u8)>,
}

impl DiskFile {
    fn made_by(input: &[u8], script: &str) -> Rc<Self> {
        let file = fs::File::open(run(input, script).path().join("out")).unwrap();
        Rc::new(Self { file, reads: RefCell::default(), flip: Cell::default() })
    }
}

impl Disk for DiskFile {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        self.file.read_exact_at(bytes, offset).map_err(|why| why.to_string())?;
        self.reads.borrow_mut().push(offset..offset + bytes.len() as u64);
        let (at, bits) = self.flip.get();
        bytes.get_mut(at.wrapping_sub(offset) as usize).into_iter().for_each(|byte| *byte ^= bits);
        Ok(())
    }
}

const SMALL_ROOT: &str = "mkdir -p r/boot r/etc; cp in r/boot/vmlinuz-6.1-long-name; echo 1 >r/etc/os-release
    echo i >r/boot/initramfs-6.1-long-name.img; echo old >r/boot/vmlinuz-5; ln -s boot/vmlinuz-6.1-long-name r/vmlinuz";

#[test]
fn each_file_system_is_read_bare_and_in_each_kind_of_partition() {
    let kernel = kernel(100_000).repeat(3);
    let uuid = "01234567-89ab-cdef-0123-456789abcdef";
    let dos = "label: dos\nlabel-id: 0xabc1234";
    for (name, maker) in MAKERS {
        for (table, partition, root) in [
            (String::new(), None, None),
            (format!("{dos}\n2048,2048\n12288,"), Some(2), Some("0abc1234-02")),
            (format!("{dos}\n2048,,E\n4096,2048\n12288,"), Some(6), Some("0abc1234-06")),
            (format!("label: gpt\nstart=12288,uuid={uuid}"), Some(1), Some(uuid)),
        ] {
            let place = match partition {
                None => "mv part out".to_owned(),
                Some(_) => format!(
                    "truncate -s 6M out; dd if=part of=out bs=1M seek=6 conv=sparse; truncate -s +2M out
                     echo '{table}' | sfdisk -q --no-tell-kernel out"
                ),
            };
            let disk: Rc<dyn Disk> =
                DiskFile::made_by(&kernel, &format!("{SMALL_ROOT}\n{maker}\n{place}"));
            let found = find(&disk).unwrap();
            assert_eq!(found.partition, partition, "{name}");
            assert_eq!(found.root_partition.as_deref(), root, "{name}");
            let volume = Volume::open(disk, partition).unwrap();
            assert!(volume.read(&found.kernel.unwrap(), 1 << 20).unwrap() == kernel, "{name}");
            // FAT has a copy in place of the link.
            let initrd = volume.read("/boot/initramfs-6.1-long-name.img", 2).unwrap();
            assert_eq!(initrd, b"i\n", "{name}");
            assert_eq!(found.initrd.is_some(), !name.starts_with("FAT"), "{name}");
        }
    }
}

#[test]
fn damage_to_a_file_system_never_panics() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (name, maker) in MAKERS {
        let file = DiskFile::made_by(&kernel(5000), &format!("{SMALL_ROOT}\n{maker}\nmv part out"));
        let disk: Rc<dyn Disk> = file.clone();
        let boot = || {
            let found = find(&disk).ok()?;
            Volume::open(disk.clone(), None).ok()?.read(&found.kernel?, 1 << 20).ok()
        };
        assert!(boot().is_some());
        let mut reads = file.reads.take();
        reads.sort_by_key(|read| read.start);
        reads.dedup();
        let failures = (0..400).filter(|_| {
            let read = rng.choice(&reads).unwrap();
            file.flip.set((rng.u64(read.start..read.end.min(read.start + 128)), rng.u8(1..)));
            file.reads.take();
            boot().is_none()
        });
        assert_ne!(failures.count(), 0, "{name}");
    }
}

#[test]
fn loader_entries_name_the_kernel_and_a_root_that_only_the_initrd_finds() {
    let script = format!(
        r"mkdir -p r/loader/entries r/id/6.9 r/id/6.10; touch r/id/6.9/linux r/id/6.10/linux r/id/6.10/initrd
        for v in 6.9 6.10 6.11; do
            printf 'title Linux\r\nlinux  /id/%s/linux\r\ninitrd /ucode.img\r\ninitrd id/%s/initrd $tuned\r\n' $v $v
            printf 'options root=/dev/vg/root\noptions $more ro\n'
        done | split -l 6 - r/loader/entries/
        (cd r/loader/entries; mv aa id-6.9.conf; mv ab id-6.10.conf; mv ac id-6.11.conf)
        {}; mv part out",
        MAKERS[3].1
    );
    let in_partition = "truncate -s 20M disk; dd if=out of=disk bs=1M seek=1 conv=notrunc
        echo 2048,16M,ef | sfdisk -q --no-tell-kernel disk; mv disk out";
    let expected = BootFiles {
        partition: Some(1),
        file_system: Some(FileSystemType::Fat),
        kernel: Some("/id/6.10/linux".into()),
        initrd: Some("/id/6.10/initrd".into()),
        command_line: Some("root=/dev/vg/root ro".into()),
        root_partition: None,
    };
    let disk: Rc<dyn Disk> = DiskFile::made_by(&[], &format!("{script}\n{in_partition}"));
    assert_eq!(find(&disk), Ok(expected));
}

#[test]
fn a_root_below_the_top_of_a_btrfs_is_searched() {
    let script = format!(
        "mkdir -p r/@/boot r/@/etc/kernel; touch r/@/boot/vmlinuz-1 r/@/etc/os-release
         echo rootflags=subvol=@ >r/@/etc/kernel/cmdline; {}; mv part out",
        MAKERS[2].1
    );
    let found = find(&(DiskFile::made_by(&[], &script) as _)).unwrap();
    assert_eq!(found.kernel.as_deref(), Some("/@/boot/vmlinuz-1"));
    assert_eq!(found.command_line.as_deref(), Some("rootflags=subvol=@"));
}

#[test]
fn a_file_system_that_loops_is_given_up() {
    let maze = r#"mkdir -p m/z
        ln -s "m/$(yes z/../ | head -190 | tr -d '\n')../second" vmlinuz
        ln -s "m/$(yes z/../ | head -190 | tr -d '\n')../vmlinuz" second"#;
    for (fill, cause) in [("ln -s vmlinuz vmlinuz", "too many levels"), (maze, "loops")] {
        let error = find(&ext4(fill)).unwrap_err().to_string();
        assert!(error.contains("/vmlinuz") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_superblock_that_asks_for_gigabytes_of_memory_is_refused() {
    // The logarithm of a block's size, and the high half of the number of blocks.
    for (field, value) in [(24, 19), (0x150, 200)] {
        let mut bytes = vec![0; 4096];
        ext4("true").read(0, &mut bytes).unwrap();
        bytes[1024 + field] = value;
        let error = find(&(Rc::new(Bytes(bytes)) as _)).unwrap_err().to_string();
        assert!(error.contains("too large, or its groups too many"), "{error}");
    }
}

#[test]
fn a_link_that_claims_a_terabyte_is_refused() {
    let script = "mkdir r; ln -s kernel r/vmlinuz; mke2fs -qt ext4 -d r out 4M
                  debugfs -wR 'set_inode_field vmlinuz size 0x10000000000' out";
    let error = find(&(Rc::new(Bytes(shell(&[], script))) as _)).unwrap_err().to_string();
    assert!(error.contains("/vmlinuz") && error.contains("too long"), "{error}");
}
