//! Disks as vendors ship them.

use std::fs;
use std::os::unix::fs::FileExt;

use rekindle_build::FreeBlocks;

use crate::common::{Publisher, noise};

const MIB: usize = 1 << 20;
const IMAGES: [&str; 14] = [
    "qcow2",
    "qcow2 -o compat=0.10",
    "qcow2 -o cluster_size=512",
    "qcow2 -o extended_l2=on",
    "qcow2 -o preallocation=metadata",
    "qcow2 -c",
    "qcow2 -c -o compression_type=zstd",
    "vpc -o force_size=on,subformat=fixed",
    "vpc -o force_size=on",
    "vhdx -o block_size=1M",
    "vdi",
    "vdi -o static=on",
    "vmdk",
    "vmdk -o subformat=streamOptimized",
];

/// Has published `raw`, which has noise, holes and text, and ends within a block of any format.
fn with_raw() -> Publisher {
    let publisher = Publisher::new();
    let text = b"some text ".repeat(4000);
    let mut raw = [noise(70_000, 1), vec![0; 4 * MIB], text, noise(1000, 2)].concat();
    raw.resize(raw.len().next_multiple_of(512), 7);
    publisher.write("raw", &raw);
    publisher.report("raw");
    assert!(fs::read(publisher.unpack(1)).unwrap() == raw);
    publisher
}

fn convert(format: &str) -> String {
    format!("qemu-img convert -f raw -O {format} raw out")
}

#[test]
fn each_hypervisor_s_image_is_its_raw_disk() {
    let publisher = with_raw();
    for format in IMAGES {
        publisher.assert_twin(&convert(format));
        // Without its footer, nothing tells a fixed VHD from a raw disk.
        let end = if format.ends_with("fixed") { "tail" } else { "head" };
        publisher.shell("mv out whole");
        publisher.assert_refused(&format!("{end} -c 66K whole >out"), "cut short");
    }
    // Stale data lies under a cluster that reads as zeros, and in an internal snapshot.
    for options in ["compat=1.1", "extended_l2=on"] {
        publisher.assert_twin(&format!(
            "{}; qemu-io -c 'write -P 1 1M 64K' -c 'write -P 2 2M 64K' out; qemu-img snapshot -c old out
             qemu-io -c 'write -P 3 1M 4K' -c 'write -z 1M 64K' -c 'write -z 2M 64K' out",
            convert(&format!("qcow2 -o {options}"))
        ));
    }
}

#[test]
fn a_vmdk_that_was_streamed_has_its_directory_in_a_footer() {
    let publisher = with_raw();
    publisher.shell(&convert("vmdk -o subformat=streamOptimized"));
    let mut image = publisher.read("out");
    image.resize(image.len().next_multiple_of(512) + 512, 0);
    image.extend_from_within(..512);
    image.extend([0; 512]);
    image[56..64].fill(0xff);
    publisher.write("streamed", image);
    publisher.assert_twin("cp streamed out");
    publisher.assert_refused("head -c -1024 streamed >out", "cut short");
}

#[test]
fn blocks_far_into_a_large_image_land_in_their_place_at_no_cost() {
    let publisher = Publisher::new();
    publisher.shell(
        "truncate -s 100G raw; qemu-io -f raw -c 'write -P 1 4097M 4K' -c 'write -P 2 99G 1K' raw",
    );
    publisher.report("raw");
    for format in ["qcow2", "vpc -o force_size=on", "vhdx", "vdi", "vmdk"] {
        publisher.assert_twin(&convert(format));
    }
    publisher.assert_twin("tar -Scf out raw --transform s/raw/disk.raw/");
    publisher.assert_refused("qemu-img create -qf qcow2 out 2T", "more than 1 TiB");
}

#[test]
fn an_image_never_has_another_file_read() {
    let publisher = with_raw();
    publisher.shell("qemu-img convert -O vmdk raw parent.vmdk");
    for (script, words) in [
        ("qemu-img create -qf qcow2 -b raw -F raw out", "needs a backing file"),
        ("qemu-img create -qf qcow2 -o data_file=data out 1M", "needs an external data file"),
        ("qemu-img create -qf vmdk -b parent.vmdk -F vmdk out", "needs a parent disk"),
        ("qemu-img create -qf vmdk -o subformat=monolithicFlat out 1M", "a VMDK descriptor"),
        (
            "qemu-img create -qf vmdk -o subformat=twoGbMaxExtentSparse s.vmdk 1M; mv s-s001.vmdk out",
            "needs other extents",
        ),
        (
            "qemu-img create -qf vdi out 1M; printf '\\4' | dd of=out bs=1 seek=76 conv=notrunc",
            "needs a parent disk",
        ),
    ] {
        publisher.assert_refused(script, words);
    }
    // The type of a differencing disk is one higher, and so its checksum is one lower.
    publisher.shell(&convert("vpc"));
    let mut image = publisher.read("out");
    let footer = image.last_chunk_mut::<512>().unwrap();
    footer[63] += 1;
    publisher.write("damaged", &image);
    publisher.assert_refused("cp damaged out", "its footer is damaged");
    let checksum = image.last_chunk_mut::<448>().unwrap().first_chunk_mut().unwrap();
    *checksum = (u32::from_be_bytes(*checksum) - 1).to_be_bytes();
    publisher.write("child", &image);
    publisher.assert_refused("cp child out", "needs a parent disk");
}

#[test]
fn tables_that_repeat_their_data_are_refused() {
    let publisher = Publisher::new();
    publisher.shell("qemu-img create -qf vdi out 100G; qemu-io -c 'write -P 1 0 1M' out");
    let mut image = publisher.read("out");
    image[512..][..400 << 10].fill(0);
    publisher.write("bomb", image);
    publisher.assert_refused("cp bomb out", "the same data again and again");
}

#[test]
fn damage_to_an_image_never_panics() {
    let publisher = Publisher::new();
    publisher.write("raw", b"some text ".repeat(512));
    let mut rng = fastrand::Rng::with_seed(1);
    for format in IMAGES {
        publisher.shell(&convert(format));
        let clean = publisher.read("out");
        let file = fs::File::options().write(true).open(publisher.path("out")).unwrap();
        let put = |at: usize, byte| file.write_at(&[byte], at as u64);
        // What is neither zeros nor the disk's text is a header, a table or compressed.
        let is_metadata = |at: &usize| clean[*at] != 0 && !b"some text".contains(&clean[*at]);
        let places = Vec::from_iter((0..clean.len()).filter(is_metadata));
        let refusals = (0..60).filter(|_| {
            let at = rng.choice(&places).unwrap().saturating_sub(rng.usize(..4));
            put(at, [0, 0x80, 0xff, rng.u8(..)][rng.usize(..4)]).unwrap();
            // The image is converted, and then refused for this flag or for its damage.
            let refusal = publisher.publish(|options| {
                options.source = publisher.path("out");
                options.size = Some(4096);
            });
            put(at, clean[at]).unwrap();
            !refusal.unwrap_err().to_string().contains("--size")
        });
        assert_ne!(refusals.count(), 0, "{format}");
    }
}

#[test]
fn a_disk_is_taken_out_of_its_packaging() {
    let publisher = with_raw();
    publisher.shell(
        "mkdir vm; cp raw disk.raw; fallocate -d disk.raw; echo '<Envelope/>' >vm.ovf; echo notes >vm/README
         qemu-img convert -O vmdk -o subformat=streamOptimized raw vm-disk1.vmdk; gzip -k vm-disk1.vmdk
         qemu-img convert -O qcow2 raw vm/unnamed",
    );
    for script in [
        "tar --format=oldgnu -Sczf out disk.raw",
        "tar --format=pax -cf out ./disk.raw",
        "tar -cf out vm.ovf vm-disk1.vmdk",
        "tar -cf out vm.ovf vm-disk1.vmdk.gz",
        "tar -cf out vm",
        "zip -q - disk.raw vm.ovf | cat >out",
        "zip -qr a.zip vm; mv a.zip out",
        "xz -0 <vm/unnamed >out",
    ] {
        publisher.assert_twin(script);
    }
    publisher.assert_refused("tar -cf out disk.raw vm-disk1.vmdk", "several disks");
    assert_eq!(publisher.report("out:vm-disk1.vmdk").version, 1);
    publisher.assert_refused("cp raw program; tar -cf out program vm-disk1.vmdk", "it may be");
    publisher.assert_refused("tar -c disk.raw | head -c 1M >out", "cut short");
    publisher.assert_refused("zip -q - vm.ovf >out", "a zip archive, and not of a disk");
    publisher.assert_refused("zip -q - disk.raw | head -c 5000 >out", "cannot unpack");
    publisher.assert_refused("gzip <raw | gzip | gzip | gzip | gzip | gzip | gzip >out", "6 times");

    publisher
        .shell("mkdir -p root/{boot,etc}; cp vm-disk1.vmdk root/boot; tar -C root -cf root.tar .");
    assert!(publisher.report("root.tar").size > 256 << 20, "a root file system stays one");
}

#[test]
fn a_known_format_is_refused_by_name() {
    let publisher = with_raw();
    for (script, name) in [
        ("xz -0 --format=lzma <raw >out", "an lzma file"),
        ("lz4 -l <raw >out", "a legacy LZ4 file"),
        (&convert("qed"), "a QED file"),
        (&convert("qcow"), "a qcow file"),
        (&convert("parallels"), "a Parallels disk"),
        (r"printf '7z\xbc\xaf\x27\x1c\0\4' | cat - raw >out", "a 7z archive"),
        ("echo raw | cpio -o -H newc >out", "a cpio archive"),
        ("echo '<!DOCTYPE html><title>Not found</title>' >out", "a web page"),
        ("tar -cf out raw; printf x | dd of=out conv=notrunc", "a tar archive whose first header"),
    ] {
        publisher.assert_refused(script, &format!("it is {name}"));
        publisher.assert_refused(&format!("{script}; gzip -1 out; mv out.gz out"), name);
    }
}

#[test]
fn a_file_system_that_is_cut_short_is_refused() {
    let publisher = Publisher::new();
    publisher.write("root/file", noise(MIB, 1));
    for (name, make) in [
        ("ext4", "mke2fs -qt ext4 part 8M"),
        ("XFS", "truncate -s 300M part; mkfs.xfs -q part"),
        ("btrfs", "truncate -s 128M part; mkfs.btrfs -q part"),
        ("FAT", "mkfs.fat -C part 8192"),
        ("squashfs", "mksquashfs root part -quiet -nopad"),
        ("EROFS", "mkfs.erofs --quiet part root"),
    ] {
        publisher.shell(&format!("rm -f part; {make}"));
        publisher.report("part");
        let words = format!("and its {name} file system ends at");
        publisher.assert_refused("cp part out; truncate -s -1 out", &words);
        let exact = |options: &mut rekindle_build::PublishOptions| {
            options.source = publisher.path("out");
            options.free_blocks = FreeBlocks::Keep;
        };
        publisher.refusal(exact, "cut short");
    }
    // A partition may end past the disk, as long as its file system is whole.
    let disk = "truncate -s 8M out; echo 2048,6M | sfdisk -q --no-tell-kernel out";
    publisher.assert_refused(&format!("{disk}; truncate -s 4M out"), "and its partition 1 ends at");
    publisher.shell("dd if=part of=out bs=1M seek=1");
    publisher.report("out");
    publisher.assert_refused(
        &format!("{disk}; dd if=part of=out bs=1M seek=1; truncate -s -1 out"),
        "the EROFS file system in its partition 1",
    );
}
