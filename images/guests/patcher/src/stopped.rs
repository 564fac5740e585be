//! Holds all threads of a process still, and makes system calls in its name.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use crate::process::{self, Process};
use crate::system::{self, Registers, Request};

/// A thread that waits for a disk does not stop until that answers.
const TIMEOUT: Duration = Duration::from_secs(10);
const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

enum Stop {
    Interrupted,
    SystemCall,
    Signal(i32),
    Ended,
}

pub struct StoppedThreads {
    pid: i32,
    threads: BTreeSet<i32>,
}

/// Runs `work` while the process stands still.
pub fn with<T: Send>(
    pid: i32,
    work: impl FnOnce(&StoppedThreads) -> io::Result<T> + Send,
) -> io::Result<T> {
    // Only the end of its tracer lets go of a thread that has failed to stop.
    let trace = || work(&StoppedThreads::new(pid)?);
    std::thread::scope(|scope| scope.spawn(trace).join().expect("the tracer has panicked"))
}

impl StoppedThreads {
    fn new(pid: i32) -> io::Result<Self> {
        let mut stopped = Self { pid, threads: BTreeSet::new() };
        let mut seen = BTreeSet::new();
        // Until all stand still, one may start another.
        loop {
            let all = process::numbers_in(&format!("/proc/{pid}/task"))?;
            let new = Vec::from_iter(all.into_iter().filter(|&thread| seen.insert(thread)));
            if new.is_empty() {
                return Ok(stopped);
            }
            for &thread in &new {
                match system::request(thread, Request::Seize(OPTIONS)) {
                    Ok(()) => _ = stopped.threads.insert(thread),
                    Err(_) if process::has_ended(pid, thread) => continue,
                    Err(why) => return Err(io::Error::other(format!("cannot trace it: {why}"))),
                }
                // If it has just ended, the wait says so.
                let _ = system::request(thread, Request::Interrupt);
            }
            for thread in new {
                if stopped.threads.contains(&thread) && !stopped.await_interruption(thread)? {
                    stopped.threads.remove(&thread);
                }
            }
        }
    }

    fn wait(&self, thread: i32) -> io::Result<Stop> {
        let began = Instant::now();
        let mut nap = Duration::from_micros(20);
        let status = loop {
            match system::status(thread)? {
                Some(status) => break status,
                // A first thread's end is not reported while others live.
                None if process::has_ended(self.pid, thread) => return Ok(Stop::Ended),
                None if began.elapsed() > TIMEOUT => {
                    return Err(io::Error::other("it does not stop"));
                }
                None => std::thread::sleep(nap),
            }
            nap = (nap * 2).min(Duration::from_millis(5));
        };
        Ok(match libc::WSTOPSIG(status) {
            _ if !libc::WIFSTOPPED(status) => Stop::Ended,
            _ if status >> 16 == libc::PTRACE_EVENT_STOP => Stop::Interrupted,
            signal if signal == libc::SIGTRAP | 0x80 => Stop::SystemCall,
            signal => Stop::Signal(signal),
        })
    }

    /// False if it ends first. Signals that come before are delivered.
    fn await_interruption(&self, thread: i32) -> io::Result<bool> {
        loop {
            match self.wait(thread)? {
                Stop::Interrupted => return Ok(true),
                Stop::Ended => return Ok(false),
                Stop::SystemCall => self.interrupt_again(thread, 0)?,
                Stop::Signal(signal) => self.interrupt_again(thread, signal)?,
            }
        }
    }

    /// Any stop cancels an interruption that is pending.
    fn interrupt_again(&self, thread: i32, signal: i32) -> io::Result<()> {
        system::request(thread, Request::Interrupt)?;
        system::request(thread, Request::Continue(signal))
    }

    pub fn registers(&self) -> io::Result<Vec<Registers>> {
        self.threads.iter().map(|&thread| system::registers(thread)).collect()
    }

    /// One thread makes the call, and afterwards is as it was, even in a call of its own.
    pub fn call(&self, process: &Process, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        let &thread = self.threads.first().ok_or(io::ErrorKind::NotFound)?;
        // Its filter might kill it for the call.
        let options = Request::SetOptions(OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP);
        if process.has_seccomp(thread)? && system::request(thread, options).is_err() {
            return Err(io::Error::other(
                "it has a seccomp filter that this kernel cannot suspend",
            ));
        }
        let saved = system::registers(thread)?;
        let rip = find_system_call(process)?;
        let [rdi, rsi, rdx, r10, r8, r9] = arguments;
        let rax = number as u64;
        let orig_rax = u64::MAX;
        let mask = system::block_signals(thread, u64::MAX)?;
        let call = Registers { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..saved };
        let result = system::set_registers(thread, call).and_then(|()| self.run_call(thread));
        system::set_registers(thread, saved)?;
        system::block_signals(thread, mask)?;
        match result? as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    fn run_call(&self, thread: i32) -> io::Result<u64> {
        // It stops on the way in and on the way out.
        let mut stops = 0;
        let mut signal = 0;
        while stops < 2 {
            system::request(thread, Request::ToSystemCall(std::mem::take(&mut signal)))?;
            match self.wait(thread)? {
                Stop::SystemCall => stops += 1,
                Stop::Interrupted => {}
                Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Stop::Signal(_) | Stop::Ended => {
                    return Err(io::Error::other("it broke off a call"));
                }
            }
        }
        let result = system::registers(thread)?.rax;
        // Only from this kind of stop does the kernel restart the call that the thread was in.
        self.interrupt_again(thread, 0)?;
        self.await_interruption(thread).map(|_| result)
    }
}

impl Drop for StoppedThreads {
    fn drop(&mut self) {
        for &thread in &self.threads {
            let _ = system::request(thread, Request::Detach);
        }
    }
}

/// The address of such an instruction, so that none need be written.
fn find_system_call(process: &Process) -> io::Result<u64> {
    let mut code: Vec<_> = process.mappings.iter().filter(|it| it.is_code).collect();
    code.sort_by_key(|mapping| mapping.name != "[vdso]");
    let found = code.iter().find_map(|mapping| {
        let size = (mapping.range.end - mapping.range.start).min(4 << 20);
        let bytes = process.read(mapping.range.start, size as usize).ok()?;
        Some(mapping.range.start + bytes.windows(2).position(|it| it == SYSCALL)? as u64)
    });
    found.ok_or_else(|| io::Error::other("it has no code that makes a system call"))
}
