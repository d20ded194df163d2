"""Run by test_scale.py inside a network namespace: `encode` on a two-node cluster, then on a Ray of its own."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import kinelex
from kinelex.data import stream
from kinelex.tokenizers.fast import Fast


def main(data, tokenizer, folder):
    if Path("/proc/self/ns/net").readlink() == Path(f"/proc/{os.getppid()}/ns/net").readlink():
        sys.exit("Refusing to start Ray outside a network namespace of its own.")
    from ray.cluster_utils import Cluster

    @dataclass(frozen=True, eq=False, kw_only=True)
    class Mortal(Fast):
        """Kills the first worker that uses it."""

        def encode_normalized(self, chunks):
            if not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().encode_normalized(chunks)

    stream.SHARD_FRAMES = 16
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        kinelex.encode(
            data,
            Mortal(**vars(kinelex.load_tokenizer(tokenizer))),
            folder / "cluster",
            engine="ray",
            address=cluster.address,
        )
    finally:
        cluster.shutdown()
    kinelex.encode(data, tokenizer, folder / "own", engine="ray")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
