//! Turns a list of system calls into a short seccomp program.
//!
//! To fill its cache, the kernel runs each new program once for every system call that it has. That
//! would be most of the monitor's start, so the program is a binary search. The tests compare its
//! answers with those of seccompiler's list.

use std::mem::offset_of;

use libc::*;
use seccompiler::sock_filter;

use crate::arch::seccomp::AUDIT_ARCH;

/// A call is allowed if these bits of the low half of this argument have this value.
pub(super) type Condition = (u8, u32, u32);
/// Allows a call always, or under a condition.
pub(super) type Rule = (c_long, Option<Condition>);

pub(super) const ALL_BITS: u32 = u32::MAX;

/// A call that no rule allows raises `SIGSYS`, unless it has no rule and is `optional`: then it fails
/// with `ENOSYS`.
///
/// `None` if the program would be longer than a jump reaches.
pub(super) fn compile(mut rules: Vec<Rule>, optional: &[c_long]) -> Option<Vec<sock_filter>> {
    let mut program = ReverseAssembler::default();
    let allow = program.answer(SECCOMP_RET_ALLOW);
    let lack = program.answer(SECCOMP_RET_ERRNO | ENOSYS as u32);
    let kill = program.answer(SECCOMP_RET_KILL_PROCESS);
    let trap = program.answer(SECCOMP_RET_TRAP);
    rules.sort_unstable();
    rules.dedup();
    let mut targets = Vec::with_capacity(rules.len());
    for of_call in rules.chunk_by(|one, next| one.0 == next.0) {
        let target = match of_call.iter().map(|rule| rule.1).collect::<Option<Vec<_>>>() {
            Some(conditions) => program.check(&conditions, allow, trap)?,
            None => allow,
        };
        targets.push((of_call[0].0 as u32, target));
    }
    for &call in optional {
        if let Err(at) = targets.binary_search_by_key(&(call as u32), |target| target.0) {
            targets.insert(at, (call as u32, lack));
        }
    }
    // Each range of numbers goes from its start to the next one's.
    let mut ranges = vec![(0, trap)];
    for (call, target) in targets {
        ranges.pop_if(|(start, _)| *start == call);
        ranges.extend([(call, target), (call + 1, trap)]);
    }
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

    fn by_seccompiler(rules: &[Rule]) -> BpfProgram {
        let rule = |&(argument, mask, value): &Condition| {
            let test = SeccompCmpOp::MaskedEq(mask.into());
            let test = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into());
            SeccompRule::new(vec![test.unwrap()]).unwrap()
        };
        // For seccompiler, a call with no conditions is always allowed.
        let conditions = |call| {
            let its = rules.iter().filter(|it| it.0 == call).map(|it| it.1.as_ref().map(rule));
            its.collect::<Option<Vec<_>>>().unwrap_or_default()
        };
        let rules = rules.iter().map(|&(call, _)| (call, conditions(call)));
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
            let ours = compile(rules.clone(), &[]).unwrap();
            let theirs = by_seccompiler(&rules);
            let agree =
                |data| assert_eq!(run(&ours, data), run(&theirs, data), "{role:?} {data:?}");
            for number in (0..600).flat_map(|number| [number, number | OTHER_ABI]) {
                agree(call(number, AUDIT_ARCH));
                agree(call(number, OTHER_ARCH));
            }
            // Each value that a rule names, and those a bit away, in each half of each argument.
            for &(number, condition) in &rules {
                if let Some((.., value)) = condition {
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
        let program = compile(rules(Role::Api), &[SYS_clone3, SYS_read]).unwrap();
        let answers = [SYS_clone3, SYS_read].map(|it| run(&program, call(it as u32, AUDIT_ARCH)));
        assert_eq!(answers, [SECCOMP_RET_ERRNO | ENOSYS as u32, SECCOMP_RET_ALLOW]);
    }

    #[test]
    fn a_jump_that_is_too_long_is_refused() {
        assert!(compile((0..300).map(|call| (2 * call, None)).collect(), &[]).is_none());
    }
}
