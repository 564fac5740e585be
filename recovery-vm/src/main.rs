//! The recovery VM: reads a kernel and an initrd from a disk, unpacks the kernel, and hands both over.
//!
//! The monitor's build script compiles this with `--cfg unikernel`, which leaves out the standard
//! library. Any other build is there to be checked by the usual tools, and cannot run.

#![cfg_attr(unikernel, no_std, no_main)]
#![cfg_attr(not(unikernel), allow(dead_code))]

extern crate alloc;

mod arch;
mod block;
mod extract;
mod machine;
mod read_ahead;

#[cfg(not(unikernel))]
fn main() -> Result<(), &'static str> {
    Err("this runs only as a guest of rekindle-vmm, which carries its own copy")
}
