//! The system calls that each kind of thread may make. Any other ends the process with status 148.
//!
//! Filters are inherited, so the main thread's holds all the others. None lets a thread run a
//! program, start a process, make memory executable, or open a socket that is not a Unix one.

use kvm_bindings::{KVMIO, kvm_ioeventfd, kvm_irq_routing, kvm_irqfd, kvm_userspace_memory_region};
use libc::*;
use rekindle_disk::os::threads::Kind;

use super::bpf::{self, ALL_BITS, Condition, Rule};
use super::role::Role;
use crate::arch::seccomp;
use crate::error::{Context, Error};

const KVM_REQUESTS: u32 = 0xae00;
const KVM_RUN: u32 = KVM_REQUESTS | 0x80;
const KVM_SET_USER_MEMORY_REGION: u32 = _IOW::<kvm_userspace_memory_region>(KVMIO, 0x46) as u32;
/// By these a vCPU follows the guest as it sets up a PCI device.
const PCI_WIRING: [u32; 3] = [
    _IOW::<kvm_irq_routing>(KVMIO, 0x6a) as u32,
    _IOW::<kvm_irqfd>(KVMIO, 0x76) as u32,
    _IOW::<kvm_ioeventfd>(KVMIO, 0x79) as u32,
];
const USERFAULTFD_REQUESTS: u32 = 0xaa00;

#[derive(Default)]
struct Policy(Vec<Rule>);

impl Policy {
    fn allow(&mut self, calls: &[c_long]) -> &mut Self {
        self.0.extend(calls.iter().map(|&call| (call, None)));
        self
    }

    fn allow_if(&mut self, call: c_long, condition: Condition) -> &mut Self {
        self.0.push((call, Some(condition)));
        self
    }

    /// For the calls whose second argument says what they do.
    fn allow_requests(&mut self, call: c_long, requests: &[u32]) -> &mut Self {
        requests.iter().fold(self, |policy, &request| policy.allow_if(call, (1, ALL_BITS, request)))
    }

    /// Memory, locks, clocks, the log, and the end of a thread or of the process.
    fn basics(&mut self) -> &mut Self {
        self.allow(&[SYS_brk, SYS_madvise, SYS_mremap, SYS_munmap, SYS_getrandom])
            .allow_if(SYS_mmap, (2, PROT_EXEC as u32, 0))
            .allow_if(SYS_mprotect, (2, PROT_EXEC as u32, 0))
            .allow(&[SYS_futex, SYS_sched_getaffinity, SYS_sched_yield, SYS_restart_syscall])
            .allow(&[SYS_clock_gettime, SYS_clock_nanosleep, SYS_ppoll])
            .allow(seccomp::BASIC_CALLS)
            .allow(&[SYS_read, SYS_write, SYS_close])
            .allow_requests(SYS_fcntl, &[F_GETFD as u32, F_DUPFD_CLOEXEC as u32])
            .allow(&[SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack])
            .allow(&[SYS_exit, SYS_exit_group, SYS_getpid, SYS_gettid])
            .allow_if(SYS_tgkill, (0, ALL_BITS, std::process::id()))
    }

    fn events(&mut self) -> &mut Self {
        self.allow(&[SYS_epoll_ctl, SYS_epoll_pwait]).allow(seccomp::EPOLL_CALLS)
    }

    fn streams(&mut self) -> &mut Self {
        self.allow(&[SYS_recvfrom, SYS_sendto, SYS_shutdown])
    }

    fn listening(&mut self) -> &mut Self {
        self.streams().allow(&[SYS_accept4]).allow_requests(SYS_ioctl, &[FIONBIO as u32])
    }

    fn connecting(&mut self) -> &mut Self {
        self.streams().allow(&[SYS_connect]).allow_if(SYS_socket, (0, ALL_BITS, AF_UNIX as u32))
    }

    /// The open files of a verified drive, and its link to the daemon.
    fn reading_images(&mut self) -> &mut Self {
        self.events()
            .connecting()
            .allow(&[SYS_recvmsg, SYS_sendmsg, SYS_timerfd_settime])
            .allow_requests(SYS_ioctl, &[FIONBIO as u32])
            .allow(&[SYS_pread64, SYS_preadv2, SYS_lseek, SYS_fadvise64])
            .allow(&[SYS_fstat, SYS_fstatfs, SYS_newfstatat, SYS_statx])
    }

    fn starting_threads(&mut self) -> &mut Self {
        self.allow_if(SYS_clone, (0, CLONE_THREAD as u32, CLONE_THREAD as u32))
            .allow(&[SYS_rseq, SYS_set_robust_list])
            .allow_if(SYS_prctl, (0, ALL_BITS, PR_SET_NAME as u32))
    }

    /// With no flags, so a new filter can only forbid more.
    fn adding_filters(&mut self) -> &mut Self {
        self.allow_requests(SYS_seccomp, &[0])
            .allow_if(SYS_prctl, (0, ALL_BITS, PR_SET_NO_NEW_PRIVS as u32))
    }

    fn role(&mut self, role: Role) -> &mut Self {
        match role {
            Role::Api => self.listening(),
            Role::Announcer | Role::Console => self,
            Role::Attester => self.streams(),
            Role::Opener => self.main_thread(),
            Role::Pager => self
                .reading_images()
                .starting_threads()
                .allow_if(SYS_ioctl, (1, 0xff00, USERFAULTFD_REQUESTS)),
            Role::Recovery => self.events().allow_requests(SYS_ioctl, &[KVM_RUN]),
            Role::Signals => self
                .allow(&[SYS_rt_sigtimedwait])
                .allow_requests(SYS_ioctl, &[TCSETS as u32, TCSETS2 as u32]),
            // It starts and resets devices, a vhost-user server's among them.
            Role::Vcpu { has_pci, .. } => self
                .allow_requests(SYS_ioctl, if has_pci { &PCI_WIRING } else { &[] })
                .streams()
                .allow(&[SYS_epoll_ctl, SYS_sendmsg])
                .allow_requests(SYS_ioctl, &[KVM_RUN])
                .allow_requests(SYS_ioctl, seccomp::VCPU_IOCTLS)
                .allow_requests(SYS_ioctl, &[TUNSETOFFLOAD as u32]),
            Role::Other(Kind::Block) => self.reading_images().starting_threads().allow(&[
                SYS_pwrite64,
                SYS_fallocate,
                SYS_ftruncate,
                SYS_fdatasync,
                SYS_fsync,
            ]),
            Role::Other(Kind::Devices) => self.events().listening().connecting(),
            Role::Other(Kind::Hotplug) => {
                self.events().allow_requests(SYS_ioctl, &[KVM_SET_USER_MEMORY_REGION])
            }
            Role::Other(Kind::Pmem) => self.events().allow(&[SYS_fdatasync]),
            Role::Other(Kind::Healer) => self.reading_images().allow(&[
                SYS_epoll_create1,
                SYS_eventfd2,
                SYS_timerfd_create,
                SYS_flock,
            ]),
        }
    }

    fn main_thread(&mut self) -> &mut Self {
        let others =
            [Kind::Block, Kind::Devices, Kind::Healer, Kind::Hotplug, Kind::Pmem].map(Role::Other);
        let vcpu = Role::Vcpu { index: 0, has_pci: true };
        let roles =
            [Role::Api, Role::Pager, Role::Recovery, Role::Signals, vcpu].into_iter().chain(others);
        roles
            .fold(self, Self::role)
            .allow(seccomp::MAIN_THREAD_CALLS)
            .allow(&[SYS_openat, SYS_getcwd, SYS_memfd_create])
            .allow(&[SYS_linkat, SYS_renameat2, SYS_unlinkat])
            .allow(&[SYS_userfaultfd])
            .allow_requests(SYS_fcntl, &[F_GETFL as u32, F_SETFL as u32, F_ADD_SEALS as u32])
            .allow(&[SYS_bind, SYS_listen, SYS_setsockopt, SYS_rt_sigaction])
            .allow_if(SYS_ioctl, (1, 0xff00, KVM_REQUESTS))
            .allow_requests(SYS_ioctl, &[TUNSETIFF as u32, TUNSETVNETHDRSZ as u32])
            .allow_requests(SYS_ioctl, &[TCGETS as u32, TCGETS2 as u32, TIOCGPGRP as u32])
            .allow(&[SYS_getpgid])
            .allow_if(SYS_prlimit64, (0, ALL_BITS, 0))
            .allow(&[SYS_landlock_create_ruleset, SYS_landlock_restrict_self])
            .adding_filters()
    }
}

pub(super) fn rules(role: Role) -> Vec<Rule> {
    let mut policy = Policy::default();
    policy.basics().role(role);
    policy.0
}

/// Applies to the calling thread, and to those that it starts.
pub fn filter(role: Role, admits_more_filters: bool) -> Result<(), Error> {
    let mut policy = Policy(rules(role));
    if admits_more_filters {
        policy.adding_filters();
    }
    // The C library tries these two by itself, and does without. `clone3` hides its flags.
    let program = bpf::compile(policy.0, &[SYS_clone3, SYS_openat]);
    let program = program.ok_or("there are too many rules").context("cannot make the filter")?;
    seccompiler::apply_filter(&program).context("the kernel refuses")
}
