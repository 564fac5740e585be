//! Machine code for indirect functions (IFUNCs), whose symbol is a resolver that chooses the real code.

/// Where each field is. Each is relative to its own end.
pub struct Thunk {
    pub code: Vec<u8>,
    /// Name the slot.
    pub slot_fields: [usize; 2],
    pub resolver_field: usize,
}

/// Where the code starts that asks the resolver, keeps the answer in the slot, and goes there.
pub const FALLBACK: usize = 6;
/// `lea 0(%rip), %rax; ret`: a resolver whose choice is in the field.
pub const RESOLVER: [u8; 8] = [0x48, 0x8d, 0x05, 0, 0, 0, 0, 0xc3];
pub const CHOICE_FIELD: usize = 3;

/// A function that jumps to the address in a slot, followed by the [`FALLBACK`].
pub fn thunk() -> Thunk {
    const VECTORS: std::ops::Range<u8> = 0..8;
    // `movaps` between %xmmN and its place on the stack.
    let movaps = |opcode| VECTORS.flat_map(move |n| [0x0f, opcode, 0x44 | n << 3, 0x24, 16 * n]);
    let mut code = Vec::new();
    let with_field = |code: &mut Vec<u8>, instruction: &[u8], value: i32| {
        code.extend(instruction.iter().copied().chain(value.to_le_bytes()));
        code.len() - 4
    };
    let jump = with_field(&mut code, &[0xff, 0x25], 0); // jmp *slot(%rip)

    // The resolver may change any register that holds an argument.
    code.extend([0x50, 0x57, 0x56, 0x52, 0x51, 0x41, 0x50, 0x41, 0x51]); // push %rax … %r9
    code.extend([0x48, 0x83, 0xc4, 0x80]); // add $-128, %rsp
    code.extend(movaps(0x29));
    let resolver_field = with_field(&mut code, &[0xe8], 0); // call resolver
    code.extend([0x49, 0x89, 0xc3]); // mov %rax, %r11

    // The agent may have aimed the slot elsewhere meanwhile, and that stands.
    let back = FALLBACK as i32 - (code.len() as i32 + 7);
    with_field(&mut code, &[0x48, 0x8d, 0x05], back); // lea fallback(%rip), %rax
    let store = with_field(&mut code, &[0xf0, 0x4c, 0x0f, 0xb1, 0x1d], 0); // lock cmpxchg %r11, slot(%rip)

    code.extend(movaps(0x28));
    code.extend([0x48, 0x83, 0xec, 0x80]); // sub $-128, %rsp
    code.extend([0x41, 0x59, 0x41, 0x58, 0x59, 0x5a, 0x5e, 0x5f, 0x58]); // pop %r9 … %rax
    code.extend([0x41, 0xff, 0xe3]); // jmp *%r11
    Thunk { code, slot_fields: [jump, store], resolver_field }
}
