//! The system calls that are closed to a script which runs on the host's kernel.

use std::collections::BTreeMap;

use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// Kernel interfaces that ordinary programs do without, and that most kernel exploits start from.
const FORBIDDEN: &[libc::c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_file_load,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// Calls that libraries replace with older ones when told that the kernel lacks them. A filter cannot read the
/// flags of `clone3`, nor see what is submitted to an io_uring.
const ABSENT: &[libc::c_long] =
    &[libc::SYS_clone3, libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

/// Some other families, such as vsock, reach past a network namespace.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// Without namespaces, these would reach the host's processes or files, or get round the init's guard.
const FORBIDDEN_WHEN_BARE: &[libc::c_long] = &[
    libc::SYS_futimesat,
    libc::SYS_inotify_add_watch,
    libc::SYS_ioprio_set,
    libc::SYS_kcmp,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_msgctl,
    libc::SYS_msgget,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_pidfd_getfd,
    libc::SYS_process_madvise,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_ptrace,
    libc::SYS_semctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_shmget,
    libc::SYS_utime,
    libc::SYS_utimes,
];

/// The calls that the init's guard decides on or carries out, for a script without namespaces.
const GUARDED: &[libc::c_long] = &[
    libc::SYS_bind,
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_connect,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_kill,
    libc::SYS_lchown,
    libc::SYS_link,
    libc::SYS_listen,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_setpriority,
    libc::SYS_tgkill,
    libc::SYS_tkill,
    libc::SYS_unlink,
    libc::SYS_utimensat,
];

/// Guarded unless their first argument is 0, which stands for the caller.
const GUARDED_FOR_OTHERS: [libc::c_long; 5] = [
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];

/// The x32 ABI offers every call again under a higher number, which a list of forbidden numbers would miss.
const FIRST_X32: u32 = 0x4000_0000;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;
type Filters = Result<Vec<BpfProgram>, BackendError>;

/// A rule that matches if each of the arguments passes its test.
fn rule(tests: impl IntoIterator<Item = (u8, SeccompCmpOp, i64)>) -> Result<SeccompRule, BackendError> {
    let condition =
        |(index, test, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u32 as u64);
    SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
}

fn has_flag(index: u8, flag: libc::c_int) -> Result<Vec<SeccompRule>, BackendError> {
    Ok(vec![rule([(index, MaskedEq(flag as u64), flag.into())])?])
}

fn is_one_of(index: u8, values: &[i64]) -> Result<Vec<SeccompRule>, BackendError> {
    values.iter().map(|value| rule([(index, Eq, *value)])).collect()
}

/// The filters to install, in any order.
pub fn filters() -> Filters {
    let mut forbidden = whole_calls(FORBIDDEN);
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        forbidden.insert(call, has_flag(0, libc::CLONE_NEWUSER)?);
    }
    forbidden.insert(libc::SYS_socket, vec![rule(SOCKET_FAMILIES.map(|family| (0, Ne, family.into())))?]);
    Ok(vec![failing(forbidden, libc::EPERM)?, failing(whole_calls(ABSENT), libc::ENOSYS)?, absent_from(FIRST_X32)])
}

/// More filters, for a script without namespaces.
pub fn bare_filters() -> Filters {
    let mut forbidden = whole_calls(FORBIDDEN_WHEN_BARE);
    forbidden.insert(libc::SYS_clone, has_flag(0, libc::CLONE_UNTRACED)?);
    // A listener of the script's own would be asked in place of the guard.
    forbidden.insert(libc::SYS_seccomp, has_flag(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)?);
    // These connect without `connect`.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        forbidden.insert(call, has_flag(flags, libc::MSG_FASTOPEN)?);
    }
    // F_SETOWN and F_SETOWN_EX, FIOSETOWN and SIOCSPGRP aim signals. The others set a file's flags and version.
    forbidden.insert(libc::SYS_fcntl, is_one_of(1, &[8, 15])?);
    let requests = [0x8901, 0x8902, 0x4008_6602, 0x4004_6602, 0x401c_5820, 0x4008_7602, 0x4008_6604, 0x4080_6685];
    forbidden.insert(libc::SYS_ioctl, is_one_of(1, &requests)?);

    // Only sockets that must connect before they send: TCP, and Unix streams.
    let kinds = (0..16).filter(|kind| ![libc::SOCK_STREAM, libc::SOCK_SEQPACKET].contains(kind));
    let mut sockets = kinds.map(|kind| rule([(1, MaskedEq(15), kind.into())])).collect::<Result<Vec<_>, _>>()?;
    sockets.push(rule([(2, Ne, 0), (2, Ne, libc::IPPROTO_TCP.into())])?);
    sockets.push(rule([(0, Ne, libc::AF_UNIX.into()), (1, MaskedEq(15), libc::SOCK_SEQPACKET.into())])?);
    sockets.push(rule([(0, Eq, libc::AF_NETLINK.into())])?);
    forbidden.extend([(libc::SYS_socket, sockets.clone()), (libc::SYS_socketpair, sockets)]);

    let attributes = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr];
    let attributes = [attributes, [libc::SYS_removexattr, libc::SYS_lremovexattr, libc::SYS_fremovexattr]].concat();
    let mut guarded = whole_calls(GUARDED);
    for call in GUARDED_FOR_OTHERS {
        guarded.insert(call, vec![rule([(0, Ne, 0)])?]);
    }
    guarded.insert(libc::SYS_openat, has_flag(2, libc::O_RDWR)?);
    Ok(vec![
        failing(forbidden, libc::EPERM)?,
        failing(whole_calls(&attributes), libc::EOPNOTSUPP)?,
        failing(whole_calls(&[libc::SYS_pidfd_open, libc::SYS_pidfd_send_signal]), libc::ENOSYS)?,
        compile(guarded, SeccompAction::Trace(0))?,
        // Later kernels add more ways to change a file's attributes.
        absent_from(libc::SYS_fchmodat2 as u32),
    ])
}

/// Stops the script for the init at each `connect`, and at the calls that make a server.
pub fn stop_at_connect() -> Filters {
    Ok(vec![compile(whole_calls(&[libc::SYS_connect, libc::SYS_bind, libc::SYS_listen]), SeccompAction::Trace(0))?])
}

/// Stops the script for the init where it asks for a file's status with `AT_NO_AUTOMOUNT`.
pub fn stop_at_no_automount() -> Filters {
    let flag = libc::AT_NO_AUTOMOUNT;
    let rules = [(libc::SYS_statx, has_flag(2, flag)?), (libc::SYS_newfstatat, has_flag(3, flag)?)];
    Ok(vec![compile(rules.into(), SeccompAction::Trace(0))?])
}

fn whole_calls(calls: &[libc::c_long]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

fn failing(rules: Rules, errno: libc::c_int) -> Result<BpfProgram, BackendError> {
    compile(rules, SeccompAction::Errno(errno as u32))
}

fn compile(rules: Rules, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Answers ENOSYS to this call and all with higher numbers.
fn absent_from(number: u32) -> BpfProgram {
    use libc::{BPF_ABS, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    vec![
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JGE | BPF_K, number, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ]
}
