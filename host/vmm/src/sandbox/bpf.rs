//! Turns a list of system calls into a short seccomp program.
//!
//! To fill its cache, the kernel runs each new program once for every system call that it has. That
//! would be most of the monitor's start, so the program is a binary search. The tests compare its
//! answers with those of seccompiler's list.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::*;
use seccompiler::sock_filter;

use crate::arch::seccomp::AUDIT_ARCH;

/// A call is allowed if these bits of the low half of this argument have this value.
pub(super) type Condition = (u8, u32, u32);
/// For each call, the conditions of which one must hold, or `None` if it is always allowed.
pub(super) type Rules = BTreeMap<c_long, Option<Vec<Condition>>>;

pub(super) const ALL_BITS: u32 = u32::MAX;

/// Calls in `lacking` fail with `ENOSYS`, and all others that `rules` does not allow raise `SIGSYS`.
/// `None` if the program would be longer than a jump reaches.
pub(super) fn compile(rules: &Rules, lacking: &[c_long]) -> Option<Vec<sock_filter>> {
    let mut program = ReverseAssembler::default();
    let allow = program.answer(SECCOMP_RET_ALLOW);
    let lack = program.answer(SECCOMP_RET_ERRNO | ENOSYS as u32);
    let kill = program.answer(SECCOMP_RET_KILL_PROCESS);
    let trap = program.answer(SECCOMP_RET_TRAP);
    let mut targets = BTreeMap::from_iter(lacking.iter().map(|&call| (call as u32, lack)));
    for (&call, conditions) in rules {
        let target = match conditions {
            Some(conditions) => program.check(conditions, allow, trap)?,
            None => allow,
        };
        targets.insert(call as u32, target);
    }
    // Each range of numbers goes from its start to the next one's.
    let mut ranges = BTreeMap::from([(0, trap)]);
    for (call, target) in targets {
        ranges.extend([(call, target), (call + 1, trap)]);
    }
    let mut ranges = Vec::from_iter(ranges);
    ranges.dedup_by_key(|(_, target)| *target);
    program.search(&ranges)?;
    let native = program.load(offset_of!(seccomp_data, nr));
    program.branch(BPF_JEQ, AUDIT_ARCH, native, kill)?;
    program.load(offset_of!(seccomp_data, arch));
    Some(program.0.into_iter().rev().collect())
}

/// An instruction, counted from the end.
#[derive(Clone, Copy, PartialEq)]
struct Label(usize);

/// Jumps go only forwards, so a program that is written from its end knows every target.
#[derive(Default)]
struct ReverseAssembler(Vec<sock_filter>);

impl ReverseAssembler {
    fn start(&self) -> Label {
        Label(self.0.len())
    }

    fn add(&mut self, code: u32, k: u32, [jt, jf]: [u8; 2]) -> Label {
        self.0.push(sock_filter { code: code as u16, jt, jf, k });
        self.start()
    }

    fn answer(&mut self, action: u32) -> Label {
        self.add(BPF_RET | BPF_K, action, [0; 2])
    }

    fn load(&mut self, offset: usize) -> Label {
        self.add(BPF_LD | BPF_W | BPF_ABS, offset as u32, [0; 2])
    }

    /// Goes to `allow` if one of the conditions holds.
    fn check(
        &mut self,
        conditions: &[Condition],
        allow: Label,
        mut otherwise: Label,
    ) -> Option<Label> {
        for alike in conditions.chunk_by(|one, next| (one.0, one.1) == (next.0, next.1)) {
            for &(_, mask, value) in alike {
                otherwise = self.branch(BPF_JEQ, value & mask, allow, otherwise)?;
            }
            let (argument, mask, _) = alike[0];
            if mask != ALL_BITS {
                self.add(BPF_ALU | BPF_AND | BPF_K, mask, [0; 2]);
            }
            otherwise = self.load(offset_of!(seccomp_data, args) + 8 * usize::from(argument));
        }
        Some(otherwise)
    }

    /// Goes to the target of the last range that starts at or below the loaded value.
    fn search(&mut self, ranges: &[(u32, Label)]) -> Option<Label> {
        if let [(_, target)] = ranges {
            return Some(*target);
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let if_high = self.search(high)?;
        let if_low = self.search(low)?;
        self.branch(BPF_JGE, high[0].0, if_high, if_low)
    }

    fn branch(&mut self, test: u32, value: u32, if_true: Label, otherwise: Label) -> Option<Label> {
        let distance = |Label(target)| u8::try_from(self.0.len() - target).ok();
        let jumps = [distance(if_true)?, distance(otherwise)?];
        Some(self.add(BPF_JMP | test | BPF_K, value, jumps))
    }
}

#[cfg(test)]
mod tests {
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };

    use super::*;
    use crate::sandbox::Role;
    use crate::sandbox::calls::rules;

    fn by_seccompiler(rules: &Rules) -> BpfProgram {
        let rule = |&(argument, mask, value): &Condition| {
            let test = SeccompCmpOp::MaskedEq(mask.into());
            let test = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into());
            SeccompRule::new(vec![test.unwrap()]).unwrap()
        };
        let rules = rules.iter().map(|(call, it)| (*call, it.iter().flatten().map(rule).collect()));
        let trap = SeccompAction::Trap;
        let allow = SeccompAction::Allow;
        let filter = SeccompFilter::new(
            rules.collect(),
            trap,
            allow,
            TargetArch::try_from(std::env::consts::ARCH).unwrap(),
        );
        filter.unwrap().try_into().unwrap()
    }

    /// `data` is a `seccomp_data`.
    fn run(program: &[sock_filter], data: [u32; 16]) -> u32 {
        let mut next = 0;
        let mut value = 0;
        loop {
            let sock_filter { code, jt, jf, k } = program[next];
            next += 1;
            match u32::from(code) {
                code if code == BPF_LD | BPF_ABS => value = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => value &= k,
                code if code == BPF_JMP | BPF_JA => next += k as usize,
                code if code == BPF_JMP | BPF_JEQ => {
                    next += usize::from(if value == k { jt } else { jf })
                }
                code if code == BPF_JMP | BPF_JGE => {
                    next += usize::from(if value >= k { jt } else { jf })
                }
                BPF_RET => return k,
                _ => panic!("unknown instruction {code:#x}"),
            }
        }
    }

    fn call(number: u32, arch: u32) -> [u32; 16] {
        std::array::from_fn(|word| *[number, arch].get(word).unwrap_or(&0))
    }

    #[test]
    fn every_answer_is_seccompilers() {
        const OTHER_ABI: u32 = 1 << 30;
        const OTHER_ARCH: u32 = 0x4000_0003;
        let vcpu = Role::Vcpu { index: 0, has_pci: true };
        for role in [Role::Opener, Role::Api, Role::Console, Role::Pager, vcpu] {
            let rules = rules(role);
            let ours = compile(&rules, &[]).unwrap();
            let theirs = by_seccompiler(&rules);
            let agree =
                |data| assert_eq!(run(&ours, data), run(&theirs, data), "{role:?} {data:?}");
            for number in (0..600).flat_map(|number| [number, number | OTHER_ABI]) {
                agree(call(number, AUDIT_ARCH));
                agree(call(number, OTHER_ARCH));
            }
            // Each value that a rule names, and those a bit away, in each half of each argument.
            for (&number, conditions) in &rules {
                for &(.., value) in conditions.iter().flatten() {
                    for near in (0..32).map(|bit| value ^ 1 << bit).chain([value]) {
                        for (word, others) in (4..16).flat_map(|word| [(word, 0), (word, !0)]) {
                            let mut data = call(number as u32, AUDIT_ARCH);
                            data[4..].fill(others);
                            data[word] = near;
                            agree(data);
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn a_lacking_call_fails_without_a_signal() {
        let program = compile(&rules(Role::Api), &[SYS_clone3]).unwrap();
        let answer = run(&program, call(SYS_clone3 as u32, AUDIT_ARCH));
        assert_eq!(answer, SECCOMP_RET_ERRNO | ENOSYS as u32);
    }

    #[test]
    fn a_jump_that_is_too_long_is_refused() {
        assert!(compile(&(0..300).map(|call| (2 * call, None)).collect(), &[]).is_none());
    }
}
