"""A small internet of network namespaces. Nothing joins it to the machine's own network."""

import copy
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tests.fork_server import enter_namespace
from tests.harness import ROOT, alive, until

PORT = 4710
PUBLIC = "203.0.113"  # set aside for documentation, so it is nobody's
GET_TOOLS = "`scripts/prerequisites.sh test` installs it"


def tool(name):
    unpacked = ROOT / "build/servers/usr"  # by scripts/prerequisites.sh
    places = (os.environ.get("PATH", ""), "/usr/sbin", "/sbin", f"{unpacked}/sbin", f"{unpacked}/bin")
    return shutil.which(name, path=":".join(places))


def faketime_library():
    places = ("lib/*/faketime", "lib*/faketime", "local/lib/faketime")
    return next((file for place in places for file in Path("/usr").glob(f"{place}/libfaketime.so.1")), None)


@cache
def obstacle(shaping=False):
    """Why this machine cannot make an `Internet`, or None if it can."""
    for name in ("ip", "nft", *(("tc", "vde_switch", "wirefilter") if shaping else ())):
        if not tool(name):
            return f"needs `{name}`; {GET_TOOLS}"
    if shaping and not os.access("/dev/net/tun", os.W_OK):
        return "needs /dev/net/tun"
    try:
        _remove_abandoned()
        with Internet() as internet:
            internet.behind_nat()
    except AssertionError as error:
        return f"needs the privilege to make network namespaces, as root has: {error}"
    return None


def _remove_abandoned():
    """Those of a test run that was killed."""
    for path in Path("/run/netns").glob("p2pd-*"):
        maker = re.fullmatch(r"p2pd-(\d+)-[0-9a-f]{6}-\d+", path.name)
        if maker and not alive(maker[1]):  # another worker may be removing it too
            subprocess.run([tool("ip"), "netns", "delete", path.name], capture_output=True)


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, f"{' '.join(command)}: {done.stderr.strip()}"
    return done.stdout


class Host:
    """One namespace. A command runs inside it when `prefix` goes before it."""

    def __init__(self, name):
        self.name = name
        self.prefix = (tool("ip"), "netns", "exec", name)
        self.address = None
        self.outside = None  # its address as others see it

    def run(self, program, *arguments, **options):
        return _run(*self.prefix, tool(program), *arguments, **options)

    def ip(self, *commands):
        _run(tool("ip"), "-n", self.name, "-batch", "-", input="\n".join(commands) + "\n")

    def pids(self):
        return _run(tool("ip"), "netns", "pids", self.name).split()

    def filter(self, hook, *rules, kind="filter", priority=0):
        chain = f"chain {hook} {{ type {kind} hook {hook} priority {priority}; {'; '.join(rules)}; }}"
        self.run("nft", "-f", "-", input=f"table inet test {{\n{chain}\n}}\n")

    def drop_incoming(self):
        """A firewall that answers nothing, and lets this host dial out."""
        self.filter("input", "iifname eth0 tcp flags & (syn | ack) == syn drop")

    def let_out_only_to(self, other):
        self.filter("output", f"oifname eth0 ip daddr != {other.address} drop")

    def knowing(self, hosts_file):
        """This host, for a program that is to resolve the names in that file. The mount is its alone."""
        known = copy.copy(self)
        known.prefix = (
            *self.prefix,
            "sh",
            "-c",
            'mount --bind "$0" /etc/hosts && exec "$@"',
            str(hosts_file),
        )
        return known

    def open_up(self):
        self.run("nft", "flush", "ruleset")

    def move_to(self, address):
        self.ip(f"address del {self.address}/24 dev eth0", f"address add {address}/24 dev eth0")
        self.address = self.outside = address

    def with_clock(self, hours):
        """A prefix for commands whose wall clock is off. Their monotonic clock is left alone."""
        settings = {
            "LD_PRELOAD": faketime_library(),
            "FAKETIME": f"{hours:+d}h",
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_DISABLE_SHM": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,
        }
        return (*self.prefix, "env", *(f"{name}={value}" for name, value in settings.items()))

    def connect(self, other, count=1):
        """Plain TCP connections from here to another host's daemon. The caller closes them."""

        def inside():  # a namespace belongs to a thread, and a socket stays where it was made
            enter_namespace(self.name)
            return [socket.create_connection((other.address, PORT), timeout=120) for _ in range(count)]

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()


class Internet:
    """Hosts around one bridge. Leaving the `with` block removes them all."""

    def __init__(self):
        self._name = f"p2pd-{os.getpid()}-{secrets.token_hex(3)}"
        self._hosts = []
        self._wires = []
        self._core = None

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="p2pd-wires-")
        return self

    def __exit__(self, *_):
        for wire in self._wires:
            wire.kill()
            wire.communicate()
        for host in self._hosts:
            _run(tool("ip"), "netns", "delete", host.name)
        self._folder.cleanup()
        for path in Path("/dev/shm").glob("*faketime_*"):  # libfaketime leaves these when it is killed
            if (pid := path.name.rpartition("_")[2]).isdigit() and not alive(pid):
                path.unlink(missing_ok=True)

    def _namespace(self):
        host = Host(f"{self._name}-{len(self._hosts)}")
        _run(tool("ip"), "netns", "add", host.name)
        self._hosts.append(host)
        host.ip("link set lo up")
        return host

    def _port(self, host):
        return f"port{self._hosts.index(host)}"

    def host(self):
        """A machine that every other can reach."""
        if self._core is None:
            self._core = self._namespace()
            self._core.ip("link add name core type bridge", "link set dev core up")
        host = self._namespace()
        host.address = host.outside = f"{PUBLIC}.{len(self._hosts)}"
        port = self._port(host)
        self._core.ip(
            f"link add name {port} type veth peer name eth0 netns {host.name}",
            f"link set dev {port} master core up",
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set dev eth0 up")
        return host

    def behind_nat(self, keeps_ports=False):
        """A machine behind a home router of its own. All such homes use the same private addresses."""
        router, host = self.host(), self._namespace()
        host.address, host.outside = "192.168.1.2", router.address
        router.ip(
            f"link add name lan type veth peer name eth0 netns {host.name}",
            "address add 192.168.1.1/24 dev lan",
            "link set dev lan up",
        )
        host.ip(
            "address add 192.168.1.2/24 dev eth0", "link set dev eth0 up", "route add default via 192.168.1.1"
        )
        router.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        masquerade = "oifname eth0 masquerade" + ("" if keeps_ports else " random")
        router.filter("postrouting", masquerade, kind="nat", priority=100)
        router.filter("forward", "iifname eth0 ct state new drop")
        router.drop_incoming()
        return host

    def shape(self, host, *, delay_ms, loss_percent, mbit_per_s, congestion):
        """Delay and limit a host's line in each direction, and lose that share of what comes to it."""
        port = self._port(host)
        near, far = f"near-{port}", f"far-{port}"
        self._core.ip(
            f"tuntap add name {near} mode tap",
            f"tuntap add name {far} mode tap",
            f"link add name to-{port} type bridge",
            f"link set dev {port} master to-{port}",
            f"link set dev {near} master to-{port} up",
            f"link set dev {far} master core up",
            f"link set dev to-{port} up",
        )
        # Many kernels in containers lack netem, so the delay is made in user space.
        switch = Path(self._folder.name, port)
        self._start("vde_switch", "--hub", "--tap", near, "--sock", switch)
        until((switch / "ctl").exists, "vde_switch to start")
        self._start("wirefilter", "-v", f"{switch}:tap://{far}", "-d", delay_ms)
        for device in (near, far):
            until(lambda device=device: "LOWER_UP" in self._core.run("ip", "link", "show", device), device)
        rate = ("root", "tbf", "rate", f"{mbit_per_s}mbit", "burst", "16k", "latency", "100ms")
        host.run("tc", "qdisc", "add", "dev", "eth0", *rate)
        self._core.run("tc", "qdisc", "add", "dev", port, *rate)
        host.filter("input", f"iifname eth0 numgen random mod 100 < {loss_percent} drop")
        host.ip(f"route replace {PUBLIC}.0/24 dev eth0 congctl {congestion}")

    def _start(self, program, *arguments):
        """Both programs end when their input does, so they cannot outlive this process."""
        command = [*self._core.prefix, tool(program), *map(str, arguments)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._wires.append(subprocess.Popen(command, stdin=subprocess.PIPE, **quiet))
