"""Building a random layer from a config, for the verbs that test or time one."""

import argparse
import os

import torch

from ep_moe.cli import report
from ep_moe.cli.config_file import named_configs
from ep_moe.cli.options import choose_transport, positive
from ep_moe.cli.ranks import Rank
from ep_moe.config import MoEConfig
from ep_moe.layer.moe import MoE


def add_arguments(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help=f"a TOML file, a model's config.json, or one of: {', '.join(named_configs())}"
    )
    parser.add_argument("--tokens", type=positive, default=tokens, help=f"tokens on each rank (default: {tokens})")
    parser.add_argument("--seed", type=int, default=0, help="of the random weights and tokens (default: 0)")


def random_layer(config: MoEConfig, rank: Rank, args: argparse.Namespace, local: bool = False) -> MoE:
    """The same layer at any number of ranks; with no transport if `local`. Then seeds each rank differently."""
    require_memory(config, rank, args, 2 * rank.dtype.itemsize, rank.group.size())
    torch.manual_seed(args.seed)
    group, transport = None if local else rank.group, choose_transport(args, config, args.tokens)
    layer = MoE(config, group, transport=transport, backend=args.backend, device=rank.device, dtype=rank.dtype)
    for bias in (layer.router.bias, layer.router.selection_bias, layer.experts.b13, layer.experts.b2):
        if bias is not None:  # zeros would prove nothing
            torch.nn.init.normal_(bias, std=0.05)
    torch.manual_seed(args.seed + 1 + rank.group.rank())
    return layer


def require_memory(config: MoEConfig, rank: Rank, args: argparse.Namespace, bytes_a_weight: int, shares: int) -> None:
    """Refuse experts that cannot fit, if each rank holds one of `shares` equal shares."""
    on_gpu = rank.device.type == "cuda"
    neighbours = 1 if on_gpu and not args.share_gpu else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    experts = config.num_experts * (args.ranks or neighbours) / shares
    needed = experts * 3 * config.hidden_size * config.intermediate_size * bytes_a_weight
    if on_gpu:
        present = torch.cuda.get_device_properties(rank.device).total_memory
    elif hasattr(os, "sysconf"):
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > present:
        raise ValueError(
            f"the experts and their gradients need {report.size(needed)} on {rank.device}, which has "
            f"{report.size(present)}; use more devices or a smaller config"
        )
