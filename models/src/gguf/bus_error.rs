//! Survives SIGBUS, which Unix raises when a mapped file has been cut short. Windows lets nobody cut such a file.

use std::{mem, ptr};

use super::mapping::note_fault;

pub(super) fn catch() {
    // SAFETY: zeros are an empty `sigaction`, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

/// Puts zeros in the place of a file that cannot be read, so that the reader goes on to its next check. Any other
/// SIGBUS ends the process as usual.
extern "C" fn on_sigbus(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel gives a valid description.
    if let Some(mapping) = note_fault(unsafe { (*info).si_addr() }.cast_const().cast()) {
        let (start, length) = (mapping.as_ptr().cast_mut().cast(), mapping.len());
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is exactly a mapping that is never unmapped, and it stays readable.
        if unsafe { libc::mmap(start, length, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
            return;
        }
    }
    // SAFETY: both calls are allowed in a signal handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
