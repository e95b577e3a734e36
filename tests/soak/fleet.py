"""The soak's machines, and waiting for what they do."""

import time

from tests.namespaces import support
from tests.soak import tides
from tests.soak.throttle import Throttle

STRIPE_ABOVE = 4
TRAIN = {"learning_rate": 2e-3, "batch_size": 1, "sequence_length": tides.ROW_TOKENS, "eval_batches": 8}
THIN_LINE = {"delay_ms": 25, "loss_percent": 1, "mbit_per_s": 2, "congestion": "cubic"}
THIN_CAP = "256kbit/s"
FAST, USUAL, SLOW = 0.15, 0.08, 0.03  # shares of a core
PATIENCE_S = 420  # only a failing soak waits this long
_POLL_S = 1.0


class Fleet:
    """Owns the nodes, their hosts and their throttles. `sound` has those that have started and do no harm."""

    def __init__(self, internet, servers, cluster):
        self.folder = cluster.folder
        self.hosts = {}
        self.sound = []
        self._internet, self._cluster = internet, cluster
        self._shares = {}
        self._throttles = []
        self.owner = self._found()
        self.hub = self._join("hub", internet.host())
        # The two behind NAT hold the same chats, and share them out.
        shared = ("--data", self._chats("shared"))
        self.nat_a = self._join("nat-a", internet.behind_nat(keeps_ports=True), *shared, share=USUAL)
        self.nat_b = self._join("nat-b", internet.behind_nat(keeps_ports=True), *shared, share=USUAL)
        self.proxied = self._join_behind_a_proxy(servers)
        self.thin = self._join_on_a_thin_line()
        two_ranks = ("--data", self._chats("two-ranks"), "--devices", "cpu,cpu")
        self.two_ranks = self._join("two-ranks", internet.host(), *two_ranks, share=USUAL)
        self.harmful = self._join("harmful", internet.host(), "--data", self._chats("harmful"), share=USUAL)

    @property
    def nodes(self):
        return self._cluster.nodes

    @property
    def trainers(self):
        return [node for node in self.sound if node is not self.hub]

    def start(self, *nodes):
        support.start(*nodes)
        self.sound += nodes
        for node in nodes:
            self.throttle(node)

    def throttle(self, node):
        if share := self._shares[node]:
            self._throttles.append(Throttle(node, share))

    def close(self):
        while self._throttles:
            self._throttles.pop().close()

    def wait(self, condition, what, patience_s=PATIENCE_S):
        """Poll slowly until `condition` gives something true, and return that."""
        deadline = time.monotonic() + patience_s
        while True:
            for node in self.sound:
                assert node.daemon.poll() is None, f"a daemon has exited; see {node.log_file}"
                assert "Traceback" not in node.log(), f"see {node.log_file}"
            if result := condition():
                return result
            assert time.monotonic() < deadline, f"timed out waiting for {what}\n{self._statuses()}"
            time.sleep(_POLL_S)

    def wait_each(self, nodes, condition, what):
        for node in nodes:
            self.wait(lambda node=node: condition(node), f"{what} on {node.home.name}")

    def wait_round(self, round_):
        self.wait_each(self.sound, lambda node: node.status()["round"] >= round_, f"round {round_}")

    def wait_all_contribute(self):
        """Until each trainer has had new work merged, and then all nodes hold one head."""
        before = {node: node.status()["work"] for node in self.trainers}

        def has_contributed(node):
            now, then = node.status()["work"], before[node]
            return now["merged"] + now["lost"] > then["cut"] and now["merged"] > then["merged"]

        self.wait_each(self.trainers, has_contributed, "new work to be merged")
        since = self.owner.status()["round"]

        def held_by_all():
            recent = (
                {head["head"] for head in node.heads(4) if head["round"] >= since} for node in self.sound
            )
            return set.intersection(*recent)

        self.wait(held_by_all, "one head on every node")

    def _statuses(self):
        return "\n".join(f"{node.home.name}: {node.status()}" for node in self.sound)

    def _found(self):
        (template := self.folder / "template.jinja").write_text(tides.TEMPLATE)
        host = self._internet.host()
        owner = self._cluster.found(
            *support.LISTEN,
            *("--data", self._chats("owner"), "--eval-data", self._chats("held-out")),
            name="owner",
            prefix=host.prefix,
            model={"source": "tiny", "quantization": "nf4", "chat_template": str(template)},
            adapter={},
            train=TRAIN,
            rounds={},
            merge={"stripe_above": STRIPE_ABOVE},
        )
        return self._enrol(owner, host, FAST)

    def _join(self, name, host, *options, share=None):
        """Its token names the owner and the hub."""
        reachable = [support.address_of(node, self.hosts[node]) for node in self.nodes[:2]]
        bootstrap = [word for address in reachable for word in ("--bootstrap", address)]
        token = support.invite(self.owner, "--name", name, *bootstrap)
        options = (*support.LISTEN, "--follow", *options)
        return self._enrol(
            self._cluster.join(*options, token=token, name=name, prefix=host.prefix), host, share
        )

    def _join_behind_a_proxy(self, servers):
        gateway, host = self._internet.host(), self._internet.host()
        host.let_out_only_to(gateway)
        host.drop_incoming()
        host.outside = gateway.address
        proxy = f"http://{servers.http_proxy(host=gateway)}"
        return self._join("proxied", host, "--data", self._chats("proxied"), "--proxy", proxy, share=SLOW)

    def _join_on_a_thin_line(self):
        self._internet.shape(host := self._internet.host(), **THIN_LINE)
        node = self._join("thin", host, "--data", self._chats("thin"), share=USUAL)
        node.configure(upload_limit=THIN_CAP, download_limit=THIN_CAP)
        return node

    def _enrol(self, node, host, share):
        node.configure(threads=1)
        self.hosts[node], self._shares[node] = host, share
        return node

    def _chats(self, name):
        return tides.write_chats(self.folder / f"{name}.jsonl", 500)
