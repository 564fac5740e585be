//! Has glibc give a fetch's buffers back when they are freed.
//!
//! By default it learns that large buffers come and go, and from then on carves them out of each
//! thread's heap. Their sizes vary, so those heaps grow to about twice what is in flight.

/// Above the largest fetch for a guest, so that no read pays for new pages.
#[cfg(target_env = "gnu")]
const OWN_MAPPING_FROM: libc::c_int = 256 << 10;

#[cfg_attr(target_env = "gnu", expect(unsafe_code))]
pub(crate) fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers, and sets a limit under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM);
    }
}
