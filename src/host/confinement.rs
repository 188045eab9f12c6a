//! How the worker and the renderer give up what they were started with, before they read a byte of input.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{self, Gid, Uid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::model::limits;

const NOBODY: u32 = 65_534;
/// When both want a processor, the core gets about nine tenths of it. The renderers have it too: at the core's priority,
/// a few heavy templates would starve the worker, and other pods' leases would run out.
const NICENESS: i32 = 10;

/// Memory, signals, and the descriptors that the process has.
const TO_COMPUTE: [libc::c_long; 14] = [
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_madvise,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_exit_group,
];

/// What threads and timers need, and sockets that are there already. No call here takes a path.
const TO_SERVE: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_exit,
    libc::SYS_getpeername,
    libc::SYS_getpid,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_gettid,
    libc::SYS_gettimeofday,
    libc::SYS_mprotect,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_set_robust_list,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_writev,
];

/// The calls that are allowed, each with the arguments that it may have. With no rules it may have any.
type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

pub(crate) fn confine_renderer() -> Result<()> {
    let seconds = limits::RENDER_CPU_SECONDS;
    setrlimit(Resource::RLIMIT_CPU, seconds, seconds + 1)?;
    set_limit(Resource::RLIMIT_DATA, limits::RENDER_MEMORY_BYTES)?;
    rustix::process::nice(NICENESS)?;
    become_nobody()?;
    allow_only(unconditionally(&TO_COMPUTE))
}

/// The first of the worker's two steps. Call it before any thread is started.
pub(crate) fn confine_worker() -> Result<()> {
    set_limit(Resource::RLIMIT_AS, limits::WORKER_MEMORY_BYTES)?;
    set_limit(Resource::RLIMIT_NOFILE, limits::WORKER_DESCRIPTORS)?;
    rustix::process::nice(NICENESS)?;
    if unistd::geteuid().is_root() {
        lose_sight_of_files().context("cannot leave the file system, which needs SYS_CHROOT")?;
    }
    become_nobody()
}

/// The second step. Call it when the worker has its threads, since it can start no more.
pub(crate) fn filter_workers_calls() -> Result<()> {
    let mut rules = unconditionally(&TO_COMPUTE);
    rules.extend(unconditionally(TO_SERVE));
    let tcp = |family: libc::c_int| {
        let kind = SeccompCmpOp::MaskedEq(0xf);
        let kind =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, kind, number(libc::SOCK_STREAM))?;
        let protocol = argument(2, libc::IPPROTO_TCP)?;
        anyhow::Ok(SeccompRule::new(vec![
            argument(0, family)?,
            kind,
            protocol,
        ])?)
    };
    rules.insert(
        libc::SYS_socket,
        vec![tcp(libc::AF_INET)?, tcp(libc::AF_INET6)?],
    );
    let own_process = unistd::getpid().as_raw();
    let non_blocking = libc::FIONBIO as libc::c_int;
    let flags = [libc::F_GETFD, libc::F_GETFL, libc::F_SETFL];
    rules.insert(libc::SYS_tgkill, one_of(0, &[own_process])?);
    rules.insert(libc::SYS_prctl, one_of(0, &[libc::PR_SET_NAME])?);
    rules.insert(libc::SYS_ioctl, one_of(1, &[non_blocking])?);
    rules.insert(libc::SYS_fcntl, one_of(1, &flags)?);
    allow_only(rules).context("cannot install a seccomp filter")
}

/// A limit that is lower already stays.
fn set_limit(resource: Resource, limit: u64) -> Result<()> {
    let (_, hard) = getrlimit(resource)?;
    Ok(setrlimit(resource, limit.min(hard), limit.min(hard))?)
}

/// Makes the root a folder of `/proc` that belongs to a thread, which then ends. Nothing can ever be in that folder, and
/// it takes no mount and no file system that can be written.
fn lose_sight_of_files() -> Result<()> {
    let enter = || unistd::chroot("/proc/thread-self/fdinfo").and_then(|()| unistd::chdir("/"));
    let entered = std::thread::Builder::new().spawn(enter)?.join();
    Ok(entered.ok().context("its thread panicked")??)
}

/// This ends every capability too.
fn become_nobody() -> Result<()> {
    set_limit(Resource::RLIMIT_CORE, 0)?;
    if unistd::geteuid().is_root() {
        unistd::setgroups(&[])
            .and_then(|()| unistd::setgid(Gid::from_raw(NOBODY)))
            .and_then(|()| unistd::setuid(Uid::from_raw(NOBODY)))
            .context("cannot become the user nobody, which needs SETUID and SETGID")?;
    }
    // A daemon that is not root may have been given some, and a change of the user leaves those that can be inherited.
    let none = rustix::thread::CapabilitySet::empty();
    let capabilities = rustix::thread::CapabilitySets {
        effective: none,
        permitted: none,
        inheritable: none,
    };
    rustix::thread::set_capabilities(None, capabilities)?;
    // Its memory holds secrets: no core dump, and no tracing by others who are `nobody`.
    Ok(nix::sys::prctl::set_dumpable(false)?)
}

fn unconditionally(calls: &[libc::c_long]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

fn number(value: libc::c_int) -> u64 {
    value.cast_unsigned().into()
}

fn argument(index: u8, value: libc::c_int) -> Result<SeccompCondition> {
    let length = SeccompCmpArgLen::Dword;
    Ok(SeccompCondition::new(
        index,
        length,
        SeccompCmpOp::Eq,
        number(value),
    )?)
}

fn one_of(index: u8, values: &[libc::c_int]) -> Result<Vec<SeccompRule>> {
    let rule = |value: &libc::c_int| Ok(SeccompRule::new(vec![argument(index, *value)?])?);
    values.iter().map(rule).collect()
}

/// Any other call fails with `EPERM`, in every thread.
fn allow_only(rules: Rules) -> Result<()> {
    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?;
    let program = BpfProgram::try_from(filter)?;
    Ok(seccompiler::apply_filter_all_threads(&program)?)
}
