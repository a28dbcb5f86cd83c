"""Allocator tuning. It cannot be undone, so the commands apply it and library calls do not."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


@cache
def keep_freed_memory() -> None:
    """Stop glibc from unmapping large blocks: the page faults on reuse cost a fifth of a CPU training step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_THRESHOLD, 128 << 20):
            mallopt(M_TRIM_THRESHOLD, 512 << 20)
            mallopt(M_TOP_PAD, 64 << 20)  # the size of a thread's heap; a smaller pad unmaps each empty heap
