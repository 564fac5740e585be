//! A PC's keyboard controller (i8042), with a keyboard whose only keys are Ctrl, Alt and Del.
//!
//! It answers a driver's probes at once, since each that it left open would delay the boot.

use std::collections::VecDeque;

const MAX_QUEUED_BYTES: usize = 64;

const STATUS_HAS_OUTPUT: u8 = 1;
/// The self-test has passed, and the keyboard is not locked.
const STATUS_READY: u8 = 1 << 2 | 1 << 4;
const CONTROL_INTERRUPTS: u8 = 1;
const CONTROL_TESTED: u8 = 1 << 2;
const CONTROL_TRANSLATES: u8 = 1 << 6;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const TEST_CONTROLLER: u8 = 0xaa;
const TEST_PORT: u8 = 0xab;
const READ_LINES: u8 = 0xd0;
const FIRST_OTHER_WRITE: u8 = 0xd1;
const LAST_OTHER_WRITE: u8 = 0xd4;

const IDENTIFY: u8 = 0xf2;
const RESET_KEYBOARD: u8 = 0xff;
const ACKNOWLEDGE: u8 = 0xfa;

/// Three keys down and up again: in the keyboard's own codes, and as the controller translates them.
const KEYS: &[u8] = &[0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];
const TRANSLATED_KEYS: &[u8] = &[0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d];

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Keyboard {
    control: u8,
    /// The command that the next byte of data belongs to.
    pending: Option<u8>,
    output: VecDeque<u8>,
}

impl Default for Keyboard {
    fn default() -> Self {
        let control = CONTROL_INTERRUPTS | CONTROL_TESTED;
        Self { control, pending: None, output: VecDeque::new() }
    }
}

impl Keyboard {
    pub fn status(&self) -> u8 {
        STATUS_READY | if self.output.is_empty() { 0 } else { STATUS_HAS_OUTPUT }
    }

    pub fn read_data(&mut self) -> u8 {
        self.output.pop_front().unwrap_or(0)
    }

    pub fn write_command(&mut self, command: u8) {
        self.pending = None;
        match command {
            READ_CONTROL => self.answer(&[self.control]),
            TEST_CONTROLLER => self.answer(&[0x55]),
            TEST_PORT | READ_LINES => self.answer(&[0]),
            WRITE_CONTROL | FIRST_OTHER_WRITE..=LAST_OTHER_WRITE => self.pending = Some(command),
            _ => {}
        }
    }

    pub fn write_data(&mut self, byte: u8) {
        match (self.pending.take(), byte) {
            (Some(WRITE_CONTROL), _) => self.control = byte,
            (Some(_), _) => {}
            (None, IDENTIFY) => self.answer(&[ACKNOWLEDGE, 0xab, 0x83]),
            (None, RESET_KEYBOARD) => self.answer(&[ACKNOWLEDGE, 0xaa]),
            (None, _) => self.answer(&[ACKNOWLEDGE]),
        }
    }

    /// False if the guest has left too many earlier keys unread.
    pub fn press_ctrl_alt_del(&mut self) -> bool {
        let keys = if self.control & CONTROL_TRANSLATES == 0 { KEYS } else { TRANSLATED_KEYS };
        let fits = self.output.len() + keys.len() <= MAX_QUEUED_BYTES;
        if fits {
            self.output.extend(keys);
        }
        fits
    }

    /// Ask after each call that changes it.
    pub fn wants_interrupt(&self) -> bool {
        !self.output.is_empty() && self.control & CONTROL_INTERRUPTS != 0
    }

    fn answer(&mut self, bytes: &[u8]) {
        self.output.clear();
        self.output.extend(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_the_control_byte_and_are_bounded() {
        let mut keyboard = Keyboard::default();
        keyboard.write_command(WRITE_CONTROL);
        keyboard.write_data(CONTROL_TRANSLATES);
        assert_eq!((0..100).filter(|_| keyboard.press_ctrl_alt_del()).count(), 8);
        assert!(!keyboard.wants_interrupt() && keyboard.status() & STATUS_HAS_OUTPUT != 0);
        assert_eq!([(); 8].map(|()| keyboard.read_data()), TRANSLATED_KEYS);
    }
}
