//! The serial console: a 16550 UART on standard input and output.
//!
//! Nothing is queued beyond the UART's own FIFO. Input waits for the guest to read it, and a vCPU
//! that writes waits for the reader of standard output.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use crate::threads::lock;

pub struct Console {
    uart: Mutex<Uart>,
    guest_acted: Condvar,
}

struct Uart {
    chip: Serial<Line, NoEvents, Stdout>,
    input_is_waiting: bool,
}

impl Console {
    pub fn new(irq: EventFd) -> Self {
        let uart = Uart { chip: Serial::new(Line(irq), Stdout), input_is_waiting: false };
        Self { uart: Mutex::new(uart), guest_acted: Condvar::new() }
    }

    pub fn read(&self, register: u8) -> u8 {
        let mut uart = lock(&self.uart);
        let value = uart.chip.read(register);
        self.wake_input(&mut uart);
        value
    }

    pub fn write(&self, register: u8, value: u8) {
        let mut uart = lock(&self.uart);
        // A guest outlives the reader of its console.
        let _ = uart.chip.write(register, value);
        self.wake_input(&mut uart);
    }

    fn wake_input(&self, uart: &mut Uart) {
        if uart.input_is_waiting && uart.chip.fifo_capacity() > 0 {
            uart.input_is_waiting = false;
            self.guest_acted.notify_one();
        }
    }

    /// Returns when standard input ends.
    pub fn forward_stdin(&self) {
        // A background job that reads its terminal is stopped, guest and all, unless it blocks this.
        let _ = vmm_sys_util::signal::block_signal(libc::SIGTTIN);
        let (stdin, mut buffer) = (io::stdin(), [0; 64]);
        while let Ok(count @ 1..) =
            patiently(&stdin, PollFlags::IN, || rustix::io::read(&stdin, &mut buffer))
        {
            self.enqueue(&buffer[..count]);
        }
    }

    fn enqueue(&self, mut input: &[u8]) {
        let mut uart = lock(&self.uart);
        loop {
            input = &input[uart.chip.enqueue_raw_bytes(input).unwrap_or(0)..];
            if input.is_empty() {
                return;
            }
            uart.input_is_waiting = true;
            uart = self.guest_acted.wait(uart).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

struct Line(EventFd);

impl Trigger for Line {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        // It fails only when the counter is full, and then an interrupt is pending.
        let _ = self.0.write(1);
        Ok(())
    }
}

/// Unbuffered, so that a killed monitor has shown all that its guest wrote.
struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stdout = io::stdout();
        Ok(patiently(&stdout, PollFlags::OUT, || rustix::io::write(&stdout, bytes))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks even if whoever shares the descriptor has made it non-blocking.
fn patiently(
    fd: &impl AsFd,
    ready: PollFlags,
    mut transfer: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match transfer() {
            Err(Errno::AGAIN | Errno::INTR) => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(fd, ready)], None))?;
            }
            outcome => return outcome,
        }
    }
}
