//! What must be known of instructions: where they branch to, and where a jump may be put.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
use rekindle_patch::{JUMP, Site, is_inside};

use super::{Error, fail};

pub const NOP_5: [u8; JUMP] = [0x0f, 0x1f, 0x44, 0, 0];
pub const NOP_2: [u8; 2] = [0x66, 0x90];
const ENDBR: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Their addresses count from the start of `code`.
pub fn decode(code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::new(64, code, DecoderOptions::NONE).into_iter()
}

pub fn branch_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

pub fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

pub fn entry_skip(code: &[u8]) -> usize {
    if code.starts_with(&ENDBR) { ENDBR.len() } else { 0 }
}

/// The site of a function of `size` bytes, if its first instructions can give way to a jump. `code`
/// may go on beyond it. If it `is_relocated`, fields that could hold an address are not expected.
pub fn site(
    function: &str,
    symbol: u64,
    code: &[u8],
    size: usize,
    is_relocated: bool,
) -> Result<Site, Error> {
    let skip = entry_skip(code);
    let Some(found) = code[skip..].first_chunk::<JUMP>() else {
        fail!("{function} is too short to hold a jump");
    };
    let mut expected = found.map(Some);
    let mut decoder = Decoder::new(64, &code[skip..], DecoderOptions::NONE);
    let mut count = 0;
    while decoder.position() < JUMP {
        let instruction = decoder.decode();
        let start = instruction.ip() as usize;
        let end = instruction.next_ip() as usize;
        if skip + start >= size && !is_padding(&instruction) || instruction.is_invalid() {
            fail!("{function} is too short to hold a jump");
        }
        // A system call that is restarted goes back to its instruction.
        let mnemonic = instruction.mnemonic();
        if mnemonic == Mnemonic::Call && end < JUMP || mnemonic == Mnemonic::Syscall {
            fail!("{function} cannot be replaced: a thread may wait within its first {JUMP} bytes");
        }
        let at = decoder.get_constant_offsets(&instruction);
        let fields = [
            (at.displacement_offset(), at.displacement_size()),
            (at.immediate_offset(), at.immediate_size()),
        ];
        for (offset, size) in fields.into_iter().filter(|&(_, size)| is_relocated && size >= 4) {
            expected.iter_mut().skip(start + offset).take(size).for_each(|byte| *byte = None);
        }
        count += 1;
    }
    let mut targets = decode(&code[..size.min(code.len())]).filter_map(|it| branch_target(&it));
    if targets.any(|target| is_inside(skip as u64, target)) {
        fail!("{function} cannot be replaced: it jumps back into its first {JUMP} bytes");
    }
    let function = function.to_owned();
    let skip = skip as u8;
    Ok(Site {
        function,
        symbol,
        skip,
        expected,
        is_one_instruction: count == 1,
        entry: 0,
        indirect: None,
    })
}

/// Whether an instruction in `code`, which is at `start`, could lead to `address` or compute it. It
/// does not decode, so it may find one that is not there, and misses none.
pub fn may_refer_to(code: &[u8], start: u64, address: u64) -> bool {
    let distance = |end: usize| address.wrapping_sub(start + end as u64) as i64;
    let mut near = code.array_windows().enumerate();
    let mut short = code.array_windows().enumerate();
    near.any(|(at, &[before, a, b, c, d])| {
        let field = i32::from_le_bytes([a, b, c, d]);
        // The padding in front of a function ends in zeros too.
        i64::from(field) == distance(at + 5) && (field != 0 || matches!(before, 0xe8 | 0xe9))
    }) || short.any(|(at, &[opcode, field])| {
        matches!(opcode, 0x70..=0x7f | 0xeb) && i64::from(field as i8) == distance(at + 2)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site_of(code: &[u8], size: usize) -> Result<Site, String> {
        site("f", 0, code, size, true).map_err(|why| why.to_string())
    }

    #[test]
    fn an_entry_that_a_thread_could_come_back_to_is_refused() {
        let a_loop = [0x31, 0xc0, 0xff, 0xc0, 0xff, 0xcf, 0x75, 0xfa, 0xc3];
        assert!(site_of(&a_loop, 9).unwrap_err().contains("jumps back"));
        for waits in [[0x53, 0xff, 0xd7, 0x5b, 0xc3], [0x6a, 0x22, 0x58, 0x0f, 0x05]] {
            assert!(site_of(&waits, 5).unwrap_err().contains("may wait"));
        }
    }

    #[test]
    fn a_short_function_needs_padding_after_it() {
        assert!(site_of(&[0x31, 0xc0, 0xc3, 0x53, 0x55], 3).unwrap_err().contains("too short"));
        assert!(!site_of(&[0x31, 0xc0, 0xc3, 0x66, 0x90], 3).unwrap().is_one_instruction);
    }

    #[test]
    fn endbr_stays_and_an_address_is_not_expected() {
        let site = site_of(&[&ENDBR[..], &[0x48, 0xc7, 0xc7, 1, 2, 3, 4]].concat(), 11).unwrap();
        assert_eq!((site.skip, site.is_one_instruction), (4, true));
        assert_eq!(site.expected, [Some(0x48), Some(0xc7), Some(0xc7), None, None]);
    }
}
