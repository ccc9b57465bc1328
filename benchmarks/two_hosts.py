"""A training step of Granite's experts on two hosts, which are network namespaces joined by a slow link.

It needs root and iproute2, and no GPU. The bytes are the interface's own count, both ways.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ep_moe import AllToAll, TwoLevelAllToAll, expert_parallel, reference

HIDDEN, EXPERTS, TOP_K = 1024, 32, 8  # Granite 3.1 1B-A400M's
LINK, ADDRESSES = "link0", ("10.0.0.1", "10.0.0.2")


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def hosts(rate: str) -> Iterator[list[str]]:
    """Two namespaces that reach only each other."""
    names = [f"ep-moe-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
            ip(f"netns exec {name} tc qdisc add dev {LINK} root tbf rate {rate} burst 128kb limit 64mb")
        yield names


def launch(args: argparse.Namespace) -> int:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={args.ranks}"]
    variables = os.environ | dict(GLOO_SOCKET_IFNAME=LINK, OMP_NUM_THREADS="1")
    with hosts(args.rate) as names, contextlib.ExitStack() as stack:
        nodes = []
        for index, name in enumerate(names):
            command = [*torchrun, f"--node-rank={index}", f"--master-addr={ADDRESSES[0]}", "--", *sys.argv]
            nodes.append(stack.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *command], env=variables)))
            stack.callback(nodes[-1].terminate)
        return max(abs(node.wait()) for node in nodes)


def mark() -> tuple[float, int]:
    """The time and the bytes that have crossed, once all ranks are here."""
    dist.barrier()
    counters = Path("/sys/class/net", LINK, "statistics")
    found = time.perf_counter(), sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
    dist.barrier()
    return found


def on_rank(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    group, rank, report, results = dist.group.WORLD, dist.get_rank(), {}, []
    torch.manual_seed(rank)
    weights, ids = torch.rand(args.tokens, EXPERTS).topk(TOP_K)
    if args.trace:
        layers = torch.cat([torch.from_numpy(part) for part in np.load(args.trace).values()]).long()
        ids = layers[args.layer].chunk(group.size())[rank][: args.tokens]
    local, x = EXPERTS // group.size(), torch.randn(args.tokens, HIDDEN)
    w13, w2 = torch.randn(local, 2 * args.intermediate, HIDDEN) / 32, torch.randn(local, HIDDEN, args.intermediate) / 32
    leaves = [tensor.requires_grad_() for tensor in (x, w13, w2, weights)]
    for kind in (AllToAll, TwoLevelAllToAll):
        transport, marks = kind(EXPERTS, group), [mark()]
        for _ in range(args.steps):
            out = expert_parallel(x, w13, w2, ids, weights, transport)
            gradients = torch.autograd.grad(out, leaves, x)
            marks.append(mark())
        seconds, crossed = np.median(np.diff(marks, axis=0), axis=0)
        report[kind.__name__] = dict(seconds=round(seconds, 2), bytes=int(crossed))
        results.append([out, *gradients])
    assert max(map(reference.relative_error, *results)) < 1e-5
    if rank == 0:
        print(json.dumps(report | dict(ranks_per_node=transport.ranks_per_node)), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="an .npz of Granite's expert ids, [layers, tokens, 8] (default: even routing)")
    parser.add_argument("--layer", type=int, default=0, help="of the trace")
    parser.add_argument("--ranks", type=int, default=4, help="on each host")
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--intermediate", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rate", default="10mbit", help="of the link, each way")
    args = parser.parse_args()
    sys.exit(on_rank(args) if "RANK" in os.environ else launch(args))


if __name__ == "__main__":
    main()
