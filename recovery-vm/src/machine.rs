//! What an operating system would provide: the entry point, a heap and a way out.

#![allow(unsafe_code)]

use core::fmt::{self, Write};
use core::slice;

use linked_list_allocator::LockedHeap;
use rekindle_handover::{DONE, EXIT_PORT, HEAP, JOB, JOB_SIZE, Job, MESSAGE_PORT, OUTPUT};

use crate::arch::write_port;
use crate::block::Device;
use crate::extract::extract;

#[cfg_attr(unikernel, global_allocator)]
static ALLOCATOR: LockedHeap = LockedHeap::empty();

#[cfg(unikernel)]
core::arch::global_asm!(
    include_str!("runtime.s"),
    stack_top = const rekindle_handover::STACK_TOP,
    start = sym start,
);

#[cfg(unikernel)]
#[panic_handler]
fn panic(panic: &core::panic::PanicInfo) -> ! {
    fail(panic.message())
}

/// # Safety
/// It is called once, in the machine that `rekindle_handover` describes.
unsafe extern "C" fn start() -> ! {
    // SAFETY: The monitor wrote the job there, and nothing writes to it again.
    let job = Job::decode(unsafe { slice::from_raw_parts(JOB as *const u8, JOB_SIZE) });
    let Some(job) = job else { fail("its job is malformed") };
    // SAFETY: The monitor provides this much RAM there, which nothing else uses.
    unsafe { ALLOCATOR.lock().init(HEAP as *mut u8, job.heap_size() as usize) };
    // SAFETY: The same holds for the output.
    let output = unsafe { slice::from_raw_parts_mut(OUTPUT as _, job.output_size() as usize) };
    // SAFETY: This is the only call.
    let Some(device) = (unsafe { Device::take() }) else { fail("it has no disk") };
    match extract(&job, device, output) {
        Ok(()) => exit(DONE),
        Err(error) => fail(error),
    }
}

fn fail(why: impl fmt::Display) -> ! {
    struct Message;
    impl Write for Message {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.bytes().for_each(|byte| write_port(MESSAGE_PORT, byte));
            Ok(())
        }
    }
    let _ = write!(Message, "{why}");
    exit(!DONE)
}

fn exit(status: u8) -> ! {
    loop {
        write_port(EXIT_PORT, status);
    }
}
