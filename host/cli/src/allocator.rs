//! Keeps the memory of a service, or of a long repair, near what it has in use.
//!
//! By default glibc makes up to eight heaps for each core, and each keeps its own peak, so a service with
//! passing threads creeps upwards for hours. It also learns that large buffers come and go, and from then
//! on carves them out of those heaps, which grow to about twice what is in flight. And it keeps free pages in
//! the middle of a heap, so the busiest moment so far would set the size.

/// Before the first thread starts.
#[cfg_attr(target_env = "gnu", expect(unsafe_code))]
pub fn keep_heaps_small() {
    #[cfg(target_env = "gnu")]
    {
        /// Above the largest fetch for a guest, so that no read pays for new pages.
        const OWN_MAPPING_FROM: libc::c_int = 256 << 10;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: each call takes two integers, and sets a limit under the allocator's own lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM);
            libc::mallopt(libc::M_ARENA_MAX, (cores / 2).clamp(1, 8) as libc::c_int);
        }
        let trim = || {
            loop {
                std::thread::sleep(std::time::Duration::from_secs(5));
                // SAFETY: it gives back only pages that are free, under the same locks.
                unsafe { libc::malloc_trim(0) };
            }
        };
        // Without the thread the service is only larger.
        let _ = std::thread::Builder::new().name("trim".to_owned()).spawn(trim);
    }
}
