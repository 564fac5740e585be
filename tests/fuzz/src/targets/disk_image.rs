//! What a disk may come wrapped in: a hypervisor's format, an archive, compression.

use std::fs::File;
use std::io::Write;

use rekindle_build::unpack_disk;
use rekindle_format::MAX_STREAM_SIZE;
use rustix::fs::{MemfdFlags, memfd_create};

use super::boot::made_by;
use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[Parser { run, seeds }];

fn run(data: &[u8]) -> bool {
    let mut file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(data).unwrap();
    let unpacked = unpack_disk(file, &std::env::temp_dir());
    assert!(!unpacked.as_ref().is_err_and(|why| why.to_string().contains('\n')));
    let Ok(Some(disk)) = unpacked else { return false };
    assert!(disk.metadata().unwrap().len() <= MAX_STREAM_SIZE);
    true
}

/// The formats whose smallest file has megabytes are compressed, which keeps them small.
fn seeds() -> Vec<Vec<u8>> {
    let convert = |format| format!("qemu-img convert -f raw -O {format} kernel out");
    let scripts = [
        convert("qcow2 -o cluster_size=512"),
        convert("qcow2 -c -o cluster_size=512"),
        convert("vpc -o subformat=fixed,force_size=on"),
        "qemu-img create -qf vpc out 1M".to_owned(),
        "qemu-img create -qf vdi out 1M".to_owned(),
        convert("vmdk -o subformat=streamOptimized"),
        "qemu-img create -qf vhdx image 1M; zstd <image >out".to_owned(),
        "truncate -s 1M kernel; mv kernel disk.raw; tar -b1 -Scf out disk.raw".to_owned(),
        "mv kernel disk.raw; zip -q - disk.raw >out".to_owned(),
        "bzip2 <kernel | lz4 | gzip >out".to_owned(),
    ];
    scripts.iter().map(|script| made_by(script)).collect()
}
