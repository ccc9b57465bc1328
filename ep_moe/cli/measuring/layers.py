"""Building a random layer from a config, for the verbs that test or time one."""

import argparse
import dataclasses

import torch

from ep_moe.cli import limits
from ep_moe.cli.configs.config_file import named_configs
from ep_moe.cli.options import choose_transport, positive
from ep_moe.cli.ranks import Rank
from ep_moe.config import MoEConfig
from ep_moe.layer.moe import MoE
from ep_moe.transport.streaming.transport import StreamedAllToAll


def add_arguments(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help=f"a TOML file, a model's config.json, or one of: {', '.join(named_configs())}"
    )
    parser.add_argument("--tokens", type=positive, default=tokens, help=f"tokens on each rank (default: {tokens})")
    parser.add_argument("--seed", type=int, default=0, help="of the random weights and tokens (default: 0)")


def random_layer(config: MoEConfig, rank: Rank, args: argparse.Namespace, local: bool = False) -> MoE:
    """The same layer at any number of ranks; with no transport if `local`. Then seeds each rank differently."""
    config, size = dataclasses.replace(config, transport=choose_transport(args, config, args.tokens)), rank.group.size()
    weights, activations = limits.weight_count(config, size), limits.activation_count(config, args.tokens, size)
    limits.require_memory(2 * weights * rank.dtype.itemsize, activations * rank.dtype.itemsize, rank, args)
    torch.manual_seed(args.seed)
    layer = MoE(config, None if local else rank.group, backend=args.backend, device=rank.device, dtype=rank.dtype)
    for bias in (layer.router.bias, layer.router.selection_bias, layer.experts.b13, layer.experts.b2):
        if bias is not None:  # Zeros would prove nothing.
            torch.nn.init.normal_(bias, std=0.05)
    torch.manual_seed(args.seed + 1 + rank.group.rank())
    return layer


def describe_link(layer: MoE) -> str | None:
    """What the layer's first call on a GPU chose and measured, or None if it had nothing to measure."""
    transport = layer.transport
    if transport is None:
        return None
    lines = []
    if isinstance(transport, StreamedAllToAll):
        choice = transport.handshake.choice
        lines.append(f"Between the ranks, {choice}")
        if choice.seconds_by_sms:
            times = [f"{1e3 * seconds:.2f} ms on {sms}" for sms, seconds in sorted(choice.seconds_by_sms.items())]
            lines.append(f"That round trip by the count of SMs: {', '.join(times)}")
    rate = transport.handshake.speed.bytes_per_second
    if rate is not None:
        lines.append(f"An all-to-all carries {rate / 1e9:.3g} GB/s from each rank")
    return "\n".join(lines) or None
