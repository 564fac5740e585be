//! Keeps what is particular to x86-64 inside `src/arch`.

use std::fs;
use std::path::Path;

/// Each matches whole words, or whole parts of an identifier, in any case.
const X86_WORDS: &str = "x86 x86_64 kvm_regs kvm_sregs get_regs get_sregs kvmclock cpuid msr msrs \
    ioin ioout hlt apic lapic irqchip pit pit2 tsc tss xsave gdt long_mode acpi e820 bzimage \
    bootparam i8042 rip rsp rax eax rflags cr0 cr3 cr4 efer \
    sys_open sys_poll sys_epoll_wait sys_readlink sys_rename sys_unlink sys_arch_prctl";
/// Firecracker's API gives CPU templates in x86's terms.
const EXEMPT: [&str; 2] = ["arch", "config/cpu.rs"];

fn x86_word(line: &str) -> Option<&'static str> {
    let code = line.split("//").next().unwrap_or_default().to_lowercase();
    let parts = format!("_{}_", code.replace(|c: char| !c.is_alphanumeric(), "_"));
    X86_WORDS.split(' ').find(|word| parts.contains(&format!("_{word}_")))
}

fn search(path: &Path, found: &mut Vec<String>) {
    if EXEMPT.iter().any(|exempt| path.ends_with(exempt)) {
        return;
    }
    if path.is_dir() {
        fs::read_dir(path).unwrap().for_each(|entry| search(&entry.unwrap().path(), found));
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        for (number, line) in (1..).zip(fs::read_to_string(path).unwrap().lines()) {
            found.extend(x86_word(line).map(|word| format!("{}:{number}: {word}", path.display())));
        }
    }
}

#[test]
fn only_the_arch_module_knows_x86() {
    let mut found = Vec::new();
    search(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut found);
    assert!(found.is_empty(), "move these into src/arch/x86_64:\n{}", found.join("\n"));
}

#[test]
fn words_are_found_in_code_only() {
    assert_eq!(x86_word("Ok(VcpuExit::IoIn(port, data))"), Some("ioin"));
    assert_eq!(x86_word("vcpu.set_msr(index)"), Some("msr"));
    assert_eq!(x86_word("allow(&[SYS_openat]); // unlike x86"), None);
}
