//! The x86-64 instructions by which the VM reaches the monitor. `runtime.s` has the entry point.

#![allow(unsafe_code)]

use core::arch::asm;

pub fn wait_for_device() {
    // SAFETY: It only pauses. The compiler takes it to change memory, as the device does.
    unsafe { asm!("hlt") };
}

pub fn write_port(port: u16, byte: u8) {
    // SAFETY: Neither of the monitor's two ports changes the machine's state.
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte) };
}
