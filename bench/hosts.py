"""Several hosts on one Linux machine: network namespaces, joined by veth. It needs root and iproute2.

Run as a program, it is a link that delays each frame: hosts.py SECONDS INTERFACE INTERFACE
"""

import collections
import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SUBNET = "198.18.0"  # set aside for benchmarks, and here it has no route to anywhere

# Stands in for ssh. A name of its own keeps Open MPI from taking the hosts for one.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts sh -c "hostname $host; $*"
"""


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def processes_in(namespace: str) -> list[int]:
    return [int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split()]


@dataclass
class Hosts:
    prefix: str
    addresses: list[str]
    agent: Path

    def on(self, host: int) -> list[str]:
        """What to put before a command."""
        return ["ip", "netns", "exec", self.prefix + self.addresses[host]]

    def mpirun(self) -> list[str]:
        """What to put before a command for one rank on each host."""
        launch = ["--mca", "plm_rsh_agent", str(self.agent), "-H", ",".join(self.addresses)]
        return [*self.on(0), "mpirun", "--allow-run-as-root", "--bind-to", "none", *launch]

    @contextlib.contextmanager
    def unplugged(self, host: int) -> Iterator[None]:
        ip("-n", self.prefix + "switch", "link", "set", f"port{host}", "down")
        try:
            yield
        finally:
            ip("-n", self.prefix + "switch", "link", "set", f"port{host}", "up")

    def processes(self) -> list[int]:
        return [pid for address in self.addresses for pid in processes_in(self.prefix + address)]

    @contextlib.contextmanager
    def visit(self, host: int) -> Iterator[None]:
        """Meanwhile, the sockets of this thread and of those that it starts are that host's."""

        def enter(descriptor: int) -> None:
            if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
                raise OSError(ctypes.get_errno(), "cannot enter the namespace")

        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.prefix}{self.addresses[host]}") as there:
            enter(there.fileno())
            try:
                yield
            finally:
                enter(home.fileno())


@contextlib.contextmanager
def hosts(count: int, round_trip: float = 0) -> Iterator[Hosts]:
    """`round_trip` adds so many seconds between two hosts. Whatever still runs on a host is killed in the end."""
    prefix = f"weft{os.getpid()}-"
    switch, addresses = prefix + "switch", [f"{SUBNET}.{i + 1}" for i in range(count)]

    def remove(name: str) -> None:
        for pid in processes_in(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        ip("netns", "del", name)

    with contextlib.ExitStack() as undo:
        for name in switch, *(prefix + address for address in addresses):
            ip("netns", "add", name)
            undo.callback(remove, name)
        ip("-n", switch, "link", "add", "hub", "up", "type", "bridge")
        for i, address in enumerate(addresses):
            own = prefix + address
            ip("-n", switch, "link", "add", f"port{i}", "up", "type", "veth", "peer", "name", "eth0", "netns", own)
            ip("-n", own, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in "eth0", "lo":
                ip("-n", own, "link", "set", interface, "up")
            if not round_trip:
                ip("-n", switch, "link", "set", f"port{i}", "master", "hub")
        if round_trip:
            link = [sys.executable, __file__, str(round_trip / 2), *(f"port{i}" for i in range(count))]
            undo.callback(undo.enter_context(subprocess.Popen(["ip", "netns", "exec", switch, *link])).kill)
        agent = Path(undo.enter_context(tempfile.TemporaryDirectory())) / "agent"
        agent.write_text(AGENT.format(prefix=prefix))
        agent.chmod(0o700)
        yield Hosts(prefix, addresses, agent)


def open_port(interface: str) -> socket.socket:
    every_protocol, packet_level, offload_header, ignore_outgoing, forced_buffer = 3, 263, 15, 23, 33
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(every_protocol))
    port.setsockopt(packet_level, offload_header, 1)  # so that frames stay whole, and need no checksum
    port.setsockopt(packet_level, ignore_outgoing, 1)
    port.setsockopt(socket.SOL_SOCKET, forced_buffer, 64 << 20)
    port.bind((interface, 0))
    return port


def relay(delay: float, first: str, second: str) -> None:
    """Does what netem would, which not every kernel has."""
    ports = open_port(first), open_port(second)
    waiting: collections.deque[tuple[float, socket.socket, bytes]] = collections.deque()
    while True:
        patience = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
        for port in select.select(ports, [], [], patience)[0]:
            waiting.append((time.monotonic() + delay, ports[port is ports[0]], port.recv(1 << 17)))
        while waiting and waiting[0][0] <= time.monotonic():
            _, port, frame = waiting.popleft()
            port.send(frame)


if __name__ == "__main__":
    relay(float(sys.argv[1]), *sys.argv[2:4])
