# The entry point, and the functions that compiled code expects from a C library.

.globl _start, memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume

_start:
    mov rsp, {stack_top}
    # Compiled code uses SSE, which is off until OSFXSR and OSXMMEXCPT are set.
    mov rax, cr4
    or rax, 0x600
    mov cr4, rax
    call {start}

# Nothing unwinds, but the precompiled core library names these.
rust_eh_personality:
_Unwind_Resume:
    ud2

memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy
    # The destination starts inside the source, so copy from the end.
2:  mov cl, [rsi + rdx - 1]
    mov [rdi + rdx - 1], cl
    dec rdx
    jnz 2b
    mov rax, rdi
    ret

# Unpacking copies a few bytes at a time, for which `rep movs` is slow to start.
memcpy:
    mov rax, rdi
    xor ecx, ecx
    jmp 3f
2:  mov r8, [rsi + rcx]
    mov [rdi + rcx], r8
    add rcx, 8
3:  lea r8, [rcx + 8]
    cmp r8, rdx
    jbe 2b
    jmp 5f
4:  mov r8b, [rsi + rcx]
    mov [rdi + rcx], r8b
    inc rcx
5:  cmp rcx, rdx
    jb 4b
    ret

memset:
    mov r8, rdi
    movzx eax, sil
    mov rcx, 0x0101010101010101
    imul rax, rcx
    mov rcx, rdx
    shr rcx, 3
    rep stosq
    mov ecx, edx
    and ecx, 7
    rep stosb
    mov rax, r8
    ret

memcmp:
bcmp:
    xor eax, eax
    xor ecx, ecx
2:  cmp rcx, rdx
    je 3f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    jz 2b
3:  ret

strlen:
    or rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret
