"""Moves bytes between one host and Mooncake Store, whose wheel can only be called from Python.

Standard input is a socket to the host. The bridge reports on it after loading Mooncake and after
joining the store, with an empty line or with what has failed. Then the host sends its channels over
it, each a socket and a memory file. The bridge ends when the host hangs up.

A call on a channel is a line: a verb, and then a key, a start and a length for each range of a
value. Their bytes lie back to back in the memory. The reply is a 64-bit integer for each range, and
a negative one is Mooncake's error code.
"""

import array
import ctypes
import importlib
import itertools
import mmap
import os
import signal
import socket
import threading
from collections import Counter
from typing import Any, NamedTuple

INSTALL = "python3 -m pip install --upgrade mooncake-transfer-engine-non-cuda"
NOT_FOUND = -704
PR_SET_PDEATHSIG = 1
PR_SET_TIMERSLACK = 29
# Mooncake waits for a transfer in sleeps of microseconds, which take the cores from that transfer.
SLEEP_NANOSECONDS = 500_000
# A master that does not answer holds up the end for this many seconds.
LEAVING_TIME = 0.5


class Range(NamedTuple):
    """Some bytes of a value, and their place in a channel's memory."""

    key: str
    start: int
    length: int
    address: int


class Client:
    """Mooncake's client. Each verb is a method that takes the ranges."""

    def __init__(self, mooncake: Any) -> None:  # noqa: ANN401
        self.copies = mooncake.ReplicateConfig()
        self.copies.replica_num = max(1, int(setting("REPLICAS")))
        self.store = mooncake.MooncakeDistributedStore()
        self.segments: list[str] = []
        # Threads that read one key share its session, which the last of them ends.
        self.readers: Counter[str] = Counter()
        self.readers_lock = threading.Lock()

    def join(self) -> None:
        host, port, protocol = setting("MASTER"), int(setting("PORT")), setting("PROTOCOL")
        # This fails at once where Mooncake would try for minutes, and shows the way to the master.
        with socket.create_connection((host, port)) as master:
            own_host = setting("HOST") or master.getsockname()[0]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        metadata, devices = setting("METADATA"), setting("DEVICES")
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "2")
        os.environ.setdefault("MC_TCP_SLICE_SIZE", str(1 << 20))
        # Memory that is given here could only be taken back by `close`, which takes seconds.
        if code := self.store.setup(own_host, metadata, 0, 0, protocol, devices, address):
            raise OSError(f"Mooncake's setup fails with {code}: check the --mooncake-* options")
        if memory := int(setting("MEMORY")):
            mounted = self.store.allocate_and_mount_segment(memory, protocol)
            if code := mounted["ret"]:
                raise OSError(f"Mooncake refuses this host's --mooncake-memory with {code}")
            self.segments = mounted["segment_ids"]

    def leave(self) -> None:
        """Otherwise the master sends other hosts to this one until it misses its heartbeat."""
        if self.segments:
            self.store.unmount_and_free_segment(self.segments)

    def serve(self, socket_fd: int, memory_fd: int) -> None:
        """Answers one channel's calls, until the host closes it or stops waiting."""
        set_attribute(PR_SET_TIMERSLACK, SLEEP_NANOSECONDS)
        with socket.socket(fileno=socket_fd) as channel, channel.makefile() as lines:
            memory = mmap.mmap(memory_fd, 0)
            os.close(memory_fd)
            base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            if self.store.register_buffer(base, len(memory)):
                return
            try:
                for line in lines:
                    verb, *words = line.split()
                    starts, lengths = map(int, words[1::3]), list(map(int, words[2::3]))
                    addresses = itertools.accumulate(lengths, initial=base)
                    ranges = list(map(Range, words[::3], starts, lengths, addresses))
                    channel.sendall(array.array("q", getattr(self, verb)(ranges)))
            finally:
                self.store.unregister_buffer(base)

    def ping(self, ranges: list[Range]) -> list[int]:
        return [0] * len(ranges)

    def read(self, ranges: list[Range]) -> list[int]:
        """Replies with each value's size, at which its range is cut short.

        Unlike Mooncake's other reads, a session neither spins nor asks the master key by key.
        """
        keys = keys_of(ranges)
        with self.readers_lock:
            self.readers.update(keys)
        replies: list[int] = self.store.batch_get_session_start(keys)
        found = [index for index, code in enumerate(replies) if code == 0]
        replicas = self.store.batch_get_replica_desc([keys[i] for i in found]) if found else {}
        wanted: dict[int, Range] = {}
        for index in found:
            key, start, length, address = ranges[index]
            replies[index] = size = size_of(replicas.get(key, []))
            if start < size:
                wanted[index] = Range(key, start, min(length, size - start), address)
        codes = self.store.batch_get_into_multi_buffer_ranges(*columns(list(wanted.values())))
        for index, code in zip(wanted, codes, strict=True):
            if code < 0:
                replies[index] = code
        with self.readers_lock:
            self.readers -= Counter(keys)
            self.store.batch_get_session_end([key for key in keys if key not in self.readers])
        return replies

    def begin(self, ranges: list[Range]) -> list[int]:
        """Makes room for new values, each as long as its range."""
        keys, lengths = keys_of(ranges), [it.length for it in ranges]
        # A write that has failed leaves its session open. A host makes only one at a time.
        self.store.batch_put_session_revoke(keys)
        return list(self.store.batch_put_session_start(keys, lengths, self.copies))

    def write(self, ranges: list[Range]) -> list[int]:
        return list(self.store.batch_put_from_multi_buffer_ranges(*columns(ranges)))

    def commit(self, ranges: list[Range]) -> list[int]:
        """Makes the new values readable, and replies with the number of copies of each."""
        keys = keys_of(ranges)
        codes = self.store.batch_put_session_end(keys)
        # To ask is to take a lease, which would keep the value from being evicted for a while.
        replicas = self.store.batch_get_replica_desc(keys) if self.copies.replica_num > 1 else {}
        return [code or len(replicas.get(key, [0])) for key, code in zip(keys, codes, strict=True)]

    def replace(self, ranges: list[Range]) -> list[int]:
        keys, _, lengths, addresses = map(list, zip(*ranges, strict=True))
        return list(self.store.batch_upsert_from(keys, addresses, lengths, self.copies))

    def touch(self, ranges: list[Range]) -> list[int]:
        """The master evicts the values that were asked for longest ago."""
        return list(self.store.batch_is_exist(keys_of(ranges)))

    def remove(self, ranges: list[Range]) -> list[int]:
        return list(self.store.batch_remove(keys_of(ranges), force=True))


def keys_of(ranges: list[Range]) -> list[str]:
    return [it.key for it in ranges]


def columns(ranges: list[Range]) -> list[list[Any]]:
    """The arguments of a session's read or write."""
    places = [[it.address] for it in ranges]
    return [keys_of(ranges), places, [[it.length] for it in ranges], [[it.start] for it in ranges]]


def size_of(replicas: list[Any]) -> int:
    in_memory = (it.get_memory_descriptor() for it in replicas if it.is_memory_replica())
    return int(next((it.buffer_descriptor.size for it in in_memory), NOT_FOUND))


def setting(name: str) -> str:
    return os.environ[f"KVKEEP_BRIDGE_{name}"]


def set_attribute(option: int, value: int) -> None:
    """One of the calling thread's."""
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def load() -> Client:
    try:
        mooncake = importlib.import_module("mooncake.store")
    except ModuleNotFoundError as error:
        raise OSError(f"python3 lacks Mooncake: run `{INSTALL}`") from error
    except ImportError as error:
        needs = "it needs Debian's libibverbs1, libnuma1 and libcurl4"
        raise OSError(f"python3 cannot load Mooncake ({error}): {needs}") from error
    if not hasattr(mooncake.MooncakeDistributedStore, "batch_put_session_start"):
        raise OSError(f"python3's Mooncake is too old: run `{INSTALL}`")
    return Client(mooncake)


def main() -> None:
    # Joining may hang where no Python code can end it.
    set_attribute(PR_SET_PDEATHSIG, signal.SIGKILL)
    # The host's own descriptors, such as its port, must end with it.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    host = socket.socket(fileno=0)
    try:
        client = load()
        host.sendall(b"\n")
        client.join()
    except Exception as error:
        host.sendall(f"{error}\n".encode())
        return
    try:
        # A bridge that was stopped has to go on, to see that the host is gone.
        set_attribute(PR_SET_PDEATHSIG, signal.SIGCONT)
        host.sendall(b"\n")
        while descriptors := socket.recv_fds(host, 1, 2)[1]:
            threading.Thread(target=client.serve, args=descriptors).start()
    finally:
        leaving = threading.Thread(target=client.leave)
        leaving.start()
        leaving.join(LEAVING_TIME)


if __name__ == "__main__":
    try:
        main()
    finally:
        # Threads may be stuck in Mooncake, and its own clean-up is slow.
        os._exit(0)
