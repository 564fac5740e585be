//! The serial console: a 16550 UART on standard input and output, or on a file.
//!
//! Input waits for the guest to read it. Output that has no room is dropped, unless the console is
//! lossless: then each vCPU waits for the reader before it runs again.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Instant;

use rekindle_devices::counters;
use rekindle_devices::limiter::{Limiter, Limits};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use crate::config::SerialConfig;
use crate::error::{Context, Error};
use crate::nonblocking::NonBlockingWriter;
use crate::sync::lock;

counters!(Counters { read_count, write_count, missed_write_count, rate_limiter_dropped_bytes });

pub struct Console {
    uart: Mutex<Uart>,
    guest_acted: Condvar,
    is_backed_up: AtomicBool,
    pub counters: Arc<Counters>,
}

struct Uart {
    /// The output is apart, so that it outlasts a restored chip.
    chip: Serial<IrqLine, NoEvents, Vec<u8>>,
    output: Output,
    input_is_waiting: bool,
}

#[derive(Serialize, Deserialize)]
pub struct UartState(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Console {
    pub fn new(irq: EventFd, config: &SerialConfig, is_lossless: bool) -> Result<Self, Error> {
        let writer = match &config.serial_out_path {
            Some(path) => NonBlockingWriter::open("serial output", path)?,
            None => NonBlockingWriter::inherited(io::stdout().as_fd())
                .context("cannot use standard output")?,
        };
        let limiter = Limiter::new(Some(Limits { bandwidth: config.rate_limiter, ops: None }));
        let counters = Arc::<Counters>::default();
        let output = Output { writer, limiter, is_lossless, counters: counters.clone() };
        let uart = Mutex::new(Uart {
            chip: Serial::new(IrqLine(irq.into()), Vec::new()),
            output,
            input_is_waiting: false,
        });
        Ok(Self { uart, guest_acted: Condvar::new(), is_backed_up: false.into(), counters })
    }

    pub fn read(&self, register: u8) -> u8 {
        let mut uart = lock(&self.uart);
        let value = uart.chip.read(register);
        self.wake_input(&mut uart);
        value
    }

    pub fn write(&self, register: u8, value: u8) {
        let mut uart = lock(&self.uart);
        // Neither the line nor the buffer can fail.
        let _ = uart.chip.write(register, value);
        if let Some(byte) = uart.chip.writer_mut().pop() {
            uart.output.send(&[byte]);
        }
        self.note_backlog(&uart.output);
        self.wake_input(&mut uart);
    }

    /// Whether a vCPU has to [`Console::wait_for_reader`] before it runs.
    pub fn is_backed_up(&self) -> bool {
        self.is_backed_up.load(Ordering::Relaxed)
    }

    /// A signal ends the wait.
    pub fn wait_for_reader(&self) {
        let mut uart = lock(&self.uart);
        uart.output.writer.wait();
        self.note_backlog(&uart.output);
    }

    pub fn save(&self) -> UartState {
        UartState(lock(&self.uart).chip.state())
    }

    /// An interrupt that was pending is raised again.
    pub fn restore(&self, UartState(saved): UartState) -> Result<(), Error> {
        let mut uart = lock(&self.uart);
        let chip =
            Serial::from_state(&saved, uart.chip.interrupt_evt().clone(), NoEvents, Vec::new());
        uart.chip = chip.context("cannot restore its serial port")?;
        Ok(())
    }

    fn note_backlog(&self, output: &Output) {
        self.is_backed_up
            .store(output.is_lossless && output.writer.is_backed_up(), Ordering::Relaxed);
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
        let stdin = io::stdin();
        let mut buffer = [0; 64];
        loop {
            // Whoever shares the descriptor may have made it non-blocking. And a terminal with
            // `VMIN` 0, as `screen` makes them, reads as if it had ended whenever no key is waiting.
            if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None) == Err(Errno::INTR) {
                continue;
            }
            match rustix::io::read(&stdin, &mut buffer) {
                Ok(count @ 1..) => self.enqueue(&buffer[..count]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => return,
            }
        }
    }

    fn enqueue(&self, mut input: &[u8]) {
        self.counters.read_count.add(input.len() as u64);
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

#[derive(Clone)]
struct IrqLine(Arc<EventFd>);

impl Trigger for IrqLine {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        // It fails only when the counter is full, and then an interrupt is pending.
        let _ = self.0.write(1);
        Ok(())
    }
}

/// Unbuffered, so that a killed monitor has shown all that its guest wrote.
struct Output {
    writer: NonBlockingWriter,
    limiter: Limiter,
    is_lossless: bool,
    counters: Arc<Counters>,
}

impl Output {
    fn send(&mut self, bytes: &[u8]) {
        let send = if self.is_lossless {
            NonBlockingWriter::enqueue
        } else {
            NonBlockingWriter::try_write
        };
        let counter = if self.limiter.blocked_until(Instant::now()).is_some() {
            &self.counters.rate_limiter_dropped_bytes
        } else if send(&mut self.writer, bytes) {
            self.limiter.charge(bytes.len() as u64);
            &self.counters.write_count
        } else {
            &self.counters.missed_write_count
        };
        counter.add(bytes.len() as u64);
    }
}
