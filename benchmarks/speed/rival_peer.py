"""One hivemind peer, run by hivemind's own environment. It answers each line on stdin with one on stdout."""

import json
import sys
import time

import hivemind
import torch
from hivemind.compression import NoCompression, Uniform8BitQuantization


def main() -> None:
    size_bytes, group_size, *known = sys.argv[1:]
    parts = max(1, int(size_bytes) // 4_000_000)
    torch.seed()
    tensors = [torch.rand(int(size_bytes) // 4 // parts) for _ in range(parts)]
    # By default it would map ports on the router and look for relays.
    dht = hivemind.DHT(
        initial_peers=known,
        host_maddrs=["/ip4/127.0.0.1/tcp/0"],
        use_ipfs=False,
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        start=True,
    )
    compressions = {"uncompressed": NoCompression(), "8-bit": Uniform8BitQuantization()}
    averagers = {
        name: hivemind.DecentralizedAverager(
            [tensor.clone() for tensor in tensors],
            dht,
            prefix=name,
            compression=compression,
            target_group_size=int(group_size),  # or it waits 5 s for more
            allow_state_sharing=not known,
            start=True,
        )
        for name, compression in compressions.items()
    }
    del tensors
    print(json.dumps(str(dht.get_visible_maddrs()[0])), flush=True)
    for line in sys.stdin:
        started_at = time.time()
        if line.strip() == "fetch":
            state = averagers["uncompressed"].load_state_from_peers(timeout=120)
            whole = state is not None and len(state[1]) == parts
        else:
            whole = len(averagers[line.strip()].step(timeout=120) or ()) == int(group_size)
        print(json.dumps([started_at, time.time(), whole]), flush=True)
        state = None


if __name__ == "__main__":
    main()
