//! `ptrace`, which has no safe wrapper that covers these requests.
#![expect(unsafe_code)]

use std::io;

use libc::{c_uint, user_regs_struct};

pub use libc::user_regs_struct as Registers;

/// Requests that take a number or nothing, and touch none of this process's memory.
#[derive(Clone, Copy)]
pub enum Request {
    Seize(i32),
    SetOptions(i32),
    Interrupt,
    /// With the signal to deliver, or zero.
    Continue(i32),
    ToSystemCall(i32),
    Detach,
}

fn check(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn request(thread: i32, request: Request) -> io::Result<()> {
    let (request, number) = match request {
        Request::Seize(options) => (libc::PTRACE_SEIZE, options),
        Request::SetOptions(options) => (libc::PTRACE_SETOPTIONS, options),
        Request::Interrupt => (libc::PTRACE_INTERRUPT, 0),
        Request::Continue(signal) => (libc::PTRACE_CONT, signal),
        Request::ToSystemCall(signal) => (libc::PTRACE_SYSCALL, signal),
        Request::Detach => (libc::PTRACE_DETACH, 0),
    };
    // SAFETY: none of these requests takes a pointer.
    check(unsafe { libc::ptrace(request, thread, 0usize, number as usize) })
}

/// # Safety
/// `request` must read or write one `T` through its last argument, and any bytes must be a valid `T`.
unsafe fn exchange<T>(request: c_uint, thread: i32, value: &mut T) -> io::Result<()> {
    // SAFETY: as the caller has promised. Requests that do not want the size ignore it.
    check(unsafe { libc::ptrace(request, thread, size_of::<T>(), std::ptr::from_mut(value)) })
}

pub fn registers(thread: i32) -> io::Result<Registers> {
    // SAFETY: the structure is all integers, and is the one that this request fills.
    unsafe {
        let mut registers: user_regs_struct = std::mem::zeroed();
        exchange(libc::PTRACE_GETREGS, thread, &mut registers).map(|()| registers)
    }
}

pub fn set_registers(thread: i32, mut registers: Registers) -> io::Result<()> {
    // SAFETY: this request reads that structure.
    unsafe { exchange(libc::PTRACE_SETREGS, thread, &mut registers) }
}

/// Returns the signals that were blocked before.
pub fn block_signals(thread: i32, mut mask: u64) -> io::Result<u64> {
    let mut before = 0u64;
    // SAFETY: the kernel's set of signals has 64 bits.
    unsafe {
        exchange(libc::PTRACE_GETSIGMASK, thread, &mut before)?;
        exchange(libc::PTRACE_SETSIGMASK, thread, &mut mask)?;
    }
    Ok(before)
}

/// A traced thread's next status, if it has one yet.
pub fn status(thread: i32) -> io::Result<Option<i32>> {
    let mut status = 0;
    // SAFETY: the call writes one integer, which outlives it.
    let found = unsafe { libc::waitpid(thread, &raw mut status, libc::__WALL | libc::WNOHANG) };
    check(found.into()).map(|()| (found != 0).then_some(status))
}
