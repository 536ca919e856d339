"""Confines a process with what Linux offers to any user: namespaces, resource limits and fewer privileges."""

import contextlib
import ctypes
import math
import os
import resource
import signal
import sys

# How much the system allows. Each level includes those below it.
LIMITS = 0
NAMESPACES = 1  # no network, and no other processes in sight
READ_ONLY = 2  # no writing outside the test's own folder

_NEW_MOUNTS = 0x20000
_NEW_IPC = 0x8000000
_NEW_USERS = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000
_MS_READ_ONLY = 1
_MS_NO_PRIVILEGES = 2 | 4 | 8  # nosuid, nodev, noexec
_MS_PRIVATE_TREE = 1 << 18 | 1 << 14
_SYS_MOUNT_SETATTR = 442  # on every common architecture, since Linux 5.12
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_INNER_ID = 1000  # not 0, which would regain its capabilities by starting a program
_SPARE_USERS = 1 << 30
_NOBODY = 65534
_OWN_PROCESSES = 2  # the supervisor and the keeper
_SHARED_SLACK = 1024  # for threads that the user's other programs start meanwhile

_IS_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None, use_errno=True)


def isolate_supervisor(level: int) -> int:
    """Leaves the network. Returns how many processes and threads count against the limit before a solution starts."""
    has_own_count = _leave_root()
    if level >= NAMESPACES:
        user = os.geteuid()
        group = os.getegid()
        _call("unshare", _NEW_USERS | _NEW_NETWORK)
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{_INNER_ID} {user} 1")
        _write("/proc/self/gid_map", f"{_INNER_ID} {group} 1")
        has_own_count = has_own_count or _kernel_version() >= (5, 14)  # which counts each namespace apart
    return _OWN_PROCESSES if has_own_count else _count_threads() + _SHARED_SLACK


def isolate_keeper(level: int, folder: str, folder_bytes: int) -> None:
    """Makes the keeper's next child the first of a namespace, all of whose processes end when that child does."""
    if level >= NAMESPACES:
        _call("unshare", _NEW_PIDS | _NEW_IPC)
    if level >= READ_ONLY:
        _call("unshare", _NEW_MOUNTS)
        _mount("none", "/", "", _MS_PRIVATE_TREE)
        attributes = (ctypes.c_uint64 * 4)(_MS_READ_ONLY)
        _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, ctypes.sizeof(attributes))
        for path in filter(os.path.isdir, [folder, "/dev/shm"]):  # multiprocessing needs the second
            _mount("tmpfs", path, "tmpfs", 0, f"size={folder_bytes},nr_inodes=4096")
        os.makedirs(folder, exist_ok=True)  # in case it was under /dev/shm


def confine_solution(level: int, seconds: float, memory_bytes: int, file_bytes: int, processes: int) -> None:
    os.setsid()
    if level >= READ_ONLY:
        with contextlib.suppress(OSError):  # Containers refuse this. The namespace hides other processes' secrets.
            _mount("proc", "/proc", "proc", _MS_READ_ONLY | _MS_NO_PRIVILEGES)
    _limit(resource.RLIMIT_CPU, math.ceil(seconds + 0.1))  # Whole seconds; the keeper holds it to the exact limit.
    _limit(resource.RLIMIT_FSIZE, file_bytes)
    _limit(resource.RLIMIT_NPROC, processes)
    _limit(resource.RLIMIT_CORE, 0)
    if _IS_LINUX:
        _limit(resource.RLIMIT_AS, memory_bytes)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
    end_with_parent()


def end_with_parent() -> None:
    if _IS_LINUX:
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


def _leave_root() -> bool:
    """Root has no limit on processes, so it takes another real user. Returns whether no one else has that user.

    The effective user stays, since Python itself may be in root's home.
    """
    if not _IS_LINUX or os.getuid() != 0:
        return False
    for user in (_SPARE_USERS + os.getpid(), _NOBODY):
        with contextlib.suppress(OSError):  # A container may have few users.
            os.setresuid(user, -1, -1)
            return user != _NOBODY
    return False


def _count_threads() -> int:
    count = 0
    for name in filter(str.isdigit, os.listdir("/proc") if _IS_LINUX else []):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{name}").st_uid == os.getuid():
                count += len(os.listdir(f"/proc/{name}/task"))
    return count


def _kernel_version() -> "tuple[int, ...]":
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return int(major), int(minor)


def _limit(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _call("mount", source.encode(), os.fsencode(target), kind.encode(), flags, options.encode())


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _call(name: str, *arguments: object) -> None:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if getattr(_libc, name)(*words) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
