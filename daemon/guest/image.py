"""Readies this interpreter for the init to save, and stops. What follows that stop runs in each restored copy."""

import ctypes
import gc
import os
import sys

INSTRUCTIONS = 3
SIGTRAP = 5
PAGE = 4096
READ_WRITE = 3
PRIVATE_ANONYMOUS = 0x22
IF_FREE = 0x100000
WIPE_ON_FORK = 18


def mark_wiped_memory(libc: ctypes.PyDLL) -> ctypes.c_bool:
    """A mark that no copy may have: glibc 2.41 keeps the key for all its random numbers in memory of this kind."""
    libc.mmap.restype = ctypes.c_size_t
    page = libc.mmap(None, PAGE, READ_WRITE, PRIVATE_ANONYMOUS, -1, ctypes.c_long(0))
    mark = ctypes.c_bool.from_address(page)
    mark.value = libc.madvise(ctypes.c_size_t(page), PAGE, WIPE_ON_FORK) == 0
    return mark


def leave_the_heap(libc: ctypes.PyDLL) -> None:
    """Has glibc stop counting on one heap that grows in place, since a copy's will be elsewhere."""
    libc.sbrk.restype = libc.malloc.restype = ctypes.c_size_t
    end = -(-libc.sbrk(ctypes.c_long(0)) // PAGE) * PAGE
    libc.mmap(ctypes.c_size_t(end), PAGE, 0, PRIVATE_ANONYMOUS | IF_FREE, -1, ctypes.c_long(0))
    blocks = [libc.malloc(100_000)]
    while 0 < blocks[-1] < end:
        blocks.append(libc.malloc(100_000))
    for block in blocks:
        libc.free(ctypes.c_size_t(block))


def stop() -> None:
    libc = ctypes.PyDLL(None)
    heap_end = ctypes.addressof(ctypes.c_size_t.in_dll(libc, "__curbrk"))
    # OpenBLAS ends its threads at a fork, and starts them again when it needs them.
    child = libc.fork()
    if child == 0:
        libc._exit(0)
    os.waitpid(child, 0)
    mark = mark_wiped_memory(libc)
    gc.collect()
    leave_the_heap(libc)
    os.write(INSTRUCTIONS, heap_end.to_bytes(8, "little"))
    os.read(INSTRUCTIONS, 1)
    os.kill(os.getpid(), SIGTRAP)
    if mark.value:
        os._exit(1)


def renew() -> None:
    """Replaces all the random state that the modules of preload-modules.txt hold."""
    for name in {"random", "numpy.random"} & sys.modules.keys():
        sys.modules[name].seed()
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None
    if "_ssl" in sys.modules:
        sys.modules["_ssl"].RAND_add(os.urandom(48), 48.0)


stop()
renew()
