//! Has glibc's allocator give memory back. Left alone it keeps the most that each thread ever used, such as for a list of
//! every pod, and the daemon's size would only ever rise.
//!
//! The calls are sound because they take only integers, and touch no memory that is in use.
#![allow(unsafe_code)]

/// Call it before any thread is started.
pub(crate) fn configure() {
    #[cfg(target_env = "gnu")]
    // SAFETY: see the module's comment.
    unsafe {
        // This is the default value. To set it keeps glibc from raising it, and with it the size of the heap's idle end.
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 << 10);
        // Tasks move between threads, and room that is freed in one thread's own heap is of no use to another.
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Gives back the free pages in the midst of the heap.
pub(crate) fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: see the module's comment.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

/// The bytes that are allocated and not yet freed, where the allocator tells.
#[cfg(target_env = "gnu")]
pub(crate) fn in_use() -> Option<usize> {
    // SAFETY: see the module's comment.
    let info = unsafe { nix::libc::mallinfo2() };
    Some(info.uordblks + info.hblkhd)
}

#[cfg(not(target_env = "gnu"))]
pub(crate) fn in_use() -> Option<usize> {
    None
}
