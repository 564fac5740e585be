//! Images of any size, to the exact byte, in files and on block devices.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rekindle_e2e::{Cmd, GIB, KIB, MIB, image};

use crate::fixture::*;
use crate::mounts::{LoopDevice, privately};

const TIB: u64 = 1024 * GIB;

/// Around a sector, a block, a leaf of the tree, and its second level.
#[test]
fn each_size_is_served_and_healed_to_the_byte() {
    for size in [1, 511, 512, 4095, 4096, 4097, 512 * KIB, 512 * KIB + 1, 64 * MIB + 1] {
        let ends = [0..size.min(5000), size.saturating_sub(5000)..size];
        let host = Host::publishing(|path| image::sparse(path, size, ends, size));
        // What lies past the image's end in the disk file is not the image's.
        image::sparse(host.disk(), size + 5000, Some(size - 1..size + 5000), 0);
        let mut guest = host.guest(&["--heal", "off", "--overwrite"]);
        assert_eq!(guest.size(), size.next_multiple_of(512));
        guest.assert_reads(&host.bytes());
        let last = guest.size() - 512;
        guest.write(last, &[7; 512]).unwrap();
        guest.assert_reads(&[&host.bytes()[..last as usize], &[7; 512]].concat());
        guest.stop();

        host.heal();
        image::damage_blocks(host.disk(), &[(size - 1) / BLOCK], 2);
        host.command("check").run().exits(3);
        host.heal();
    }
}

#[test]
fn a_sparse_tebibyte_takes_no_space_and_one_byte_more_is_refused() {
    let starts = [0, 300 * GIB + BLOCK, TIB - 2 * BLOCK];
    let data = starts.map(|start| start..start + 2 * BLOCK);
    let host = Host::publishing(|path| image::sparse(path, TIB, data, 1));
    let read = |path, offset| {
        let mut bytes = vec![0; 2 * BLOCK as usize];
        File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
        bytes
    };
    let places = [&starts[..], &[700 * GIB]].concat();
    let mut guest = host.guest(&["--heal", "off"]);
    assert_eq!(guest.size(), TIB);
    places.iter().for_each(|&at| guest.assert_reads_at(at, &read(&*host.source, at)));
    guest.stop();

    image::damage_blocks(host.disk(), &Vec::from_iter(places.iter().map(|at| at / BLOCK)), 2);
    host.command("heal").ok();
    host.command("check").ok();
    assert!(places.iter().all(|&at| read(host.disk(), at) == read(&host.source, at)));
    assert_eq!(host.disk().metadata().unwrap().len(), TIB);
    assert!(allocated(host.disk()) < MIB);

    set_len(&host.source, TIB + 1);
    host.world.publish_command(&host.source, "web").run().refuses(1, &["1 TiB"]);
}

#[test]
fn a_block_device_is_healed_up_to_the_end_of_the_image() {
    privately(|| {
        let mut host = Host::publishing(|path| image::mixed(path, SIZE - 1000, 1));
        let (backing, before) = (host.world.path("backing"), noise(SIZE + MIB, 2));
        fs::write(&backing, &before).unwrap();
        let device = LoopDevice::over(&backing);
        host.disk = Some(device.path.clone());
        let bytes = host.bytes();
        host.command("heal").run().refuses(1, &["--overwrite"]);
        host.guest(&[NO_HEALER, &["--overwrite"]].concat()).assert_reads(&bytes[..MIB as usize]);
        host.command("check").run().exits(3);
        host.command("heal").ok();
        host.command("check").ok();
        assert!(fs::read(&backing).unwrap() == [&bytes[..], &before[bytes.len()..]].concat());
        host.guest(&["--read-only"]).assert_reads(&bytes);
    });
}

#[test]
fn a_block_device_that_is_too_small_or_mounted_is_left_alone() {
    privately(|| {
        let mut host = Host::mixed();
        let (backing, folder) = (host.world.path("backing"), host.world.path("mounted"));
        for (size, cause) in [(SIZE - BLOCK, "4190208 bytes"), (SIZE, "mounted")] {
            image::sparse(&backing, size, [], 0);
            Cmd::new("mke2fs").args(["-q", "-t", "ext4"]).arg(&backing).ok();
            let device = LoopDevice::over(&backing);
            if cause == "mounted" {
                fs::create_dir(&folder).unwrap();
                Cmd::new("mount").args(["-o", "ro"]).args([&device.path, &folder]).ok();
            }
            let before = fs::read(&device.path).unwrap();
            host.disk = Some(device.path.clone());
            host.command("heal").run().refuses(1, &[cause]);
            assert!(fs::read(&device.path).unwrap() == before);
        }
        Cmd::new("umount").arg(&folder).ok();
    });
}
