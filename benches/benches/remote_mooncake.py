"""Times Mooncake's own zero-copy reads, for the benchmark `remote`, which provides `store`.

The first line of input has the keys. Each further line asks for a round, whose seconds are printed.
"""

import ctypes
import mmap
import sys
import time
from collections.abc import Callable
from typing import Any

store: Any = globals()["store"]
keys = input().split()
size = store.get_size(keys[0])
sizes = [size] * len(keys)
memory = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_HUGEPAGE)
base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
ctypes.memset(base, 1, len(memory))
assert store.register_buffer(base, len(memory)) == 0
places = [base + index * size for index in range(len(keys))]


def batch() -> None:
    assert store.batch_get_into(keys, places, sizes) == sizes


def session(batch_size: int, targets: list[int]) -> None:
    store.batch_get_session_start(keys)
    for start in range(0, len(keys), batch_size):
        some = slice(start, start + batch_size)
        ranges = [[it] for it in targets[some]], [[size]] * batch_size, [[0]] * batch_size
        assert store.batch_get_into_multi_buffer_ranges(keys[some], *ranges) == sizes[some]
    store.batch_get_session_end(keys)


READS: list[Callable[[], None]] = [
    batch,
    lambda: session(len(keys), places),
    lambda: session(1, places),
    lambda: session(1, [base] * len(keys)),
]

for _ in sys.stdin:
    seconds = []
    for read in READS:
        began = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - began)
    print(*seconds)
