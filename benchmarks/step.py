"""What the expert layer adds to an eager training step, for one rank of eight, with the model of NVLink in `mirror`.

A step has two whole blocks with attention, under even routing. Its limit is the same step with `fused_experts` on an
even share of the assignments, and nothing to send. The layer's cost is 1, plus the step's time beyond that limit over
the device time of the limit's experts. The paths take turns, since both the host and the GPU drift.

With --nccl-link, there is no peer memory. The default is then `AllToAll` over a link of that rate, which takes 32 SMs.

python benchmarks/step.py [MODEL:TOKENS ...]
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import mirror
import torch
import torch.distributed as dist
import waves
from measure import Inputs, Mirror, Shape, device_ms, random_inputs, wall_ms
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from ep_moe import AllToAll, LoraWeight, expert_parallel, fused_experts
from ep_moe.cli.usual_recipe import usual_recipe
from ep_moe.transport import Transport
from ep_moe.transport.borrowing import rule
from ep_moe.transport.speed import speed_of

BLOCKS = 2
ROUNDS = 9
HEAD_SIZE = 128
# These are the heads for queries and for keys. The last two get attention of about the cost of their own.
HEADS = {"qwen3-30b": (32, 4), "qwen3-235b": (64, 4), "deepseek-v3": (64, 8), "granite": (8, 4)}
CASES = "qwen3-30b:8192", "qwen3-30b:2048", "qwen3-235b:8192", "deepseek-v3:4096"
Experts = Callable[[Tensor, Tensor], Tensor]  # This takes the tokens and their routing weights.


class Blocks(NamedTuple):
    """The weights that all blocks share, and the input."""

    inputs: Inputs
    heads: tuple[int, int]
    qkv: Tensor
    out: Tensor
    router: Tensor
    adapters: list[Tensor]  # With LoRA, these are `a` and `b` of each projection.

    @classmethod
    def random(cls, shape: Shape, heads: tuple[int, int], lora_rank: int = 0) -> "Blocks":
        inputs, _ = random_inputs(shape._replace(experts=shape.experts // mirror.RANKS, top_k=1))
        ids = waves.routings(shape, None)[0]
        inputs = inputs._replace(ids=ids, weights=torch.rand(ids.shape, device="cuda", requires_grad=True))
        queries, keys = heads
        qkv = _weight((queries + 2 * keys) * HEAD_SIZE, shape.hidden)
        out = _weight(shape.hidden, queries * HEAD_SIZE)
        adapters = []
        for experts, rows, columns in (inputs.w13.shape, inputs.w2.shape) if lora_rank else ():
            adapters += _weight(experts, lora_rank, columns), _weight(experts, rows, lora_rank)
        return cls(inputs, heads, qkv, out, _weight(shape.experts, shape.hidden), adapters)

    @property
    def trained_experts(self) -> list[Tensor]:
        return self.adapters or [self.inputs.w13, self.inputs.w2]

    def attend(self, x: Tensor) -> Tensor:
        tokens, hidden = x.shape
        queries, keys = self.heads
        projected = linear(rms_norm(x, [hidden]), self.qkv).view(
            max(tokens // 4096, 1), -1, queries + 2 * keys, HEAD_SIZE
        )
        q, k, v = (part.transpose(1, 2) for part in projected.split([queries, keys, keys], 2))
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(attended.transpose(1, 2).reshape(tokens, -1), self.out)

    def step(self, experts: Experts) -> None:
        inputs = self.inputs
        x = inputs.x
        for _ in range(BLOCKS):
            x = x + self.attend(x)
            normed = rms_norm(x, [x.shape[1]])
            x = x + experts(normed, linear(normed, self.router).float().gather(1, inputs.ids).softmax(1))
        torch.autograd.grad(x, [inputs.x, *self.trained_experts, self.qkv, self.out, self.router], x.detach())

    def layer_alone(self, experts: Experts) -> waves.Step:
        x = self.inputs.x
        weights = self.inputs.weights
        return lambda: torch.autograd.grad(experts(x, weights), [x, weights, *self.trained_experts], x.detach())


def _weight(*size: int) -> Tensor:
    return (torch.randn(size, device="cuda", dtype=torch.bfloat16) * size[-1] ** -0.5).requires_grad_()


def count_launches(work: waves.Step) -> int:
    """The kernels and copies, less those that only pace the link."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum("_note_time" not in name and "_wait_for_the_wire" not in name for name in names)


class OverNccl(AllToAll):
    def spare_sms(self, device: torch.device, sms: int) -> int:
        return 32


def paths_for(blocks: Blocks, group: Mirror) -> dict[str, Experts]:
    _, w13, w2, ids, _ = blocks.inputs
    experts = len(blocks.router)
    own_ids = ids % len(w2)
    has_peer_memory = speed_of(group).bytes_per_second is None
    default = mirror.default_transport(experts, group) if has_peer_memory else OverNccl(experts, group)
    waves.require_right(default, blocks.inputs)
    if blocks.adapters:
        w13 = LoraWeight(w13.detach(), *blocks.adapters[:2])
        w2 = LoraWeight(w2.detach(), *blocks.adapters[2:])

    def over(transport: Transport) -> Experts:
        return lambda x, weights: expert_parallel(x, w13, w2, ids, weights, transport)

    paths = {
        "limit": lambda x, weights: fused_experts(x, w13, w2, own_ids, weights),
        "default": over(default),
        "AllToAll in one wave": over(AllToAll(experts, group, waves=1)),
    }
    if not blocks.adapters:
        paths["usual recipe"] = lambda x, weights: usual_recipe(x, w13, w2, ids, weights, group)
    return paths


def take_turns(blocks: Blocks, paths: dict[str, Experts], rounds: int) -> dict[str, float]:
    """The median milliseconds of a step with each."""
    times: dict[str, list[float]] = {path: [] for path in paths}
    for _ in range(rounds):
        for path, experts in paths.items():
            times[path].append(wall_ms(functools.partial(blocks.step, experts), calls=3, rounds=1, warm_up=2))
    return {path: statistics.median(found) for path, found in times.items()}


def measure(case: str, group: Mirror, lora_rank: int, rounds: int) -> None:
    name, tokens = case.split(":")
    blocks = Blocks.random(waves.MODELS[name]._replace(tokens=int(tokens)), HEADS[name], lora_rank)
    paths = paths_for(blocks, group)
    ms = take_turns(blocks, paths, rounds)
    experts_ms = BLOCKS * device_ms(blocks.layer_alone(paths["limit"]), rounds=5)
    print(f"{case}: the experts alone take {experts_ms:.2f} ms on the device")
    for path, experts in paths.items():
        cost = 1 + (ms[path] - ms["limit"]) / experts_ms
        launches = count_launches(blocks.layer_alone(experts))
        print(f"  {path}: {ms[path]:.2f} ms a step. The layer costs {cost:.2f}, in {launches} launches", flush=True)
    if "usual recipe" in ms:
        print(f"  The default's step takes {ms['default'] / ms['usual recipe']:.2f} of the usual recipe's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train adapters on frozen experts")
    parser.add_argument("--nccl-link", type=float, metavar="GB/S")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    mirror.hold_to_nvlinks_rate()
    group = Mirror(0, mirror.RANKS)
    link = waves.Link("full-size", args.nccl_link or waves.FASTEST_LINK)
    if args.nccl_link:
        speed_of(group).bytes_per_second = 1e9 * link.rate
    with (
        mock.patch.object(dist, "all_to_all_single", link.all_to_all),
        mock.patch.object(rule, "kind_of", return_value="pcie" if args.nccl_link else "nvlink"),
    ):
        for case in args.cases:
            measure(case, group, args.lora, args.rounds)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
