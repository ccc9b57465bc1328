"""The two kinds of model that `ep-moe train` trains, behind one description."""

import argparse
import dataclasses
import itertools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.functional import scaled_dot_product_attention

from ep_moe.cli import limits
from ep_moe.cli.options import choose_transport, expert_options
from ep_moe.cli.ranks import Rank
from ep_moe.config import MoEConfig, TransportConfig
from ep_moe.layer.model import expert_stacks
from ep_moe.layer.moe import MoE
from ep_moe.training import folder
from ep_moe.transport.choice import make_transports

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_BALANCE_WEIGHT = 1e-2
_Z_WEIGHT = 1e-3


class Task(NamedTuple):
    model: nn.Module
    layers: nn.Module  # This is the model without PEFT's wrapper, whose names a placement does not have.
    blocks: nn.ModuleList
    predict: Callable[[nn.Module, Tensor], tuple[Tensor, Tensor | float]]  # It gives logits and an auxiliary loss.
    export: Callable[[Path], None] | None = None


def from_scratch(config: MoEConfig, args: argparse.Namespace, rank: Rank, experts: ProcessGroup) -> Task:
    config = dataclasses.replace(config, transport=_transport(config, args, rank))
    _require_memory(config, args, rank, experts.size())
    with rank.device:
        model = _ByteTransformer(config, args, experts, rank.group)
    return Task(model, model, model.blocks, operator.call)


def pretrained(tokenizer: "Tokenizer", args: argparse.Namespace, rank: Rank, experts: ProcessGroup) -> Task:
    from ep_moe.integrations.transformers import from_pretrained
    from ep_moe.integrations.transformers.exporting.checkpoint import write_model
    from ep_moe.integrations.transformers.loading.classes import causal_architecture

    stored = _stored_keys(args)
    base = from_pretrained(
        args.config,
        experts,
        transport=_transport(None, args, rank),
        placement=args.placement,
        quantize=args.quantize,
        backend=args.backend,
        dtype=rank.dtype if args.lora else torch.float32,
        quantization_config=None if _keeps_experts_packed(args, stored) else {"dequantize": True},
        architectures=causal_architecture(args.config),
        **expert_options(args),
    ).to(rank.device)
    # A vision tower may have experts too, so only the language model is searched.
    stacks = expert_stacks(base.get_decoder())
    model = _with_adapter(base, stacks, stored, args) if args.lora else base

    def predict(wrapped: nn.Module, tokens: Tensor) -> tuple[Tensor, float]:
        return wrapped(tokens, use_cache=False).logits, 0.0

    def save(destination: Path) -> None:
        write_model(model, destination, rank.ranks, tokenizer, replace=False)

    return Task(model, base, stacks[0], predict, save)


def _stored_keys(args: argparse.Namespace) -> list[str]:
    """Those of the checkpoint that this run resumes, if any. It decides the model's form, whatever the defaults are."""
    from ep_moe.training import shards  # This is slow to import.

    if not (args.resume and (args.checkpoint / folder.MANIFEST).exists()):
        return []
    manifest = folder.read_manifest(args.checkpoint)
    folder.verify(manifest, [".metadata"])
    return list(shards.describe(manifest.subfolder, manifest.sizes))


def _keeps_experts_packed(args: argparse.Namespace, stored: list[str]) -> bool:
    """Packed experts do not train. They serve an adapter, or a few layers that go to a checkpoint alone."""
    if args.lora:
        return True
    if stored:
        return any(key.endswith("_codes_0") for key in stored)
    return bool(args.train_last and args.checkpoint and not args.export)


def _with_adapter(
    model: nn.Module, stacks: list[nn.ModuleList], stored: list[str], args: argparse.Namespace
) -> nn.Module:
    from ep_moe.cli.training import adapter  # This imports PEFT, which is optional.

    if stored:
        targets = adapter.stored_targets(model, stored)
    else:
        targets = adapter.choose_targets(model, itertools.chain(*stacks), args.length)
    return adapter.add_adapter(model, targets, args.lora)


def _tokens_at_once(args: argparse.Namespace, rank: Rank) -> int:
    return args.batch // args.accumulate // rank.group.size() * args.length


def _transport(config: MoEConfig | None, args: argparse.Namespace, rank: Rank) -> TransportConfig:
    return choose_transport(args, config, _tokens_at_once(args, rank))


def _require_memory(config: MoEConfig, args: argparse.Namespace, rank: Rank, ep: int) -> None:
    attention = 4 * config.hidden_size**2
    weights = limits.weight_count(config, ep) + attention
    if args.fsdp:
        weights = (limits.weight_count(config, 1) + attention) // rank.group.size()
    kept = limits.activation_count(config, _tokens_at_once(args, rank), ep) * (1 if args.recompute else args.layers)
    # Each fp32 weight that trains has a gradient and two moments.
    trained = min(args.train_last or args.layers, args.layers)
    limits.require_memory(4 * weights * (args.layers + 3 * trained), kept * rank.dtype.itemsize, rank, args)


class _ByteTransformer(nn.Module):
    def __init__(self, config: MoEConfig, args: argparse.Namespace, experts: ProcessGroup, ranks: ProcessGroup) -> None:
        super().__init__()
        width = config.hidden_size
        self.embedding = nn.Embedding(256, width)
        self.position = nn.Embedding(args.length, width)
        names = {f"blocks.{number}.moe.experts": config.num_experts for number in range(args.layers)}
        transports = make_transports(config.transport, names, config.experts_per_row, experts, args.placement).values()
        self.blocks = nn.ModuleList(_Block(MoE(config, transport=t, backend=args.backend), ranks) for t in transports)
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embedding(tokens) + self.position.weight[: tokens.shape[1]]
        losses = []
        for block in self.blocks:
            x, loss = block(x)
            losses.append(loss)
        return self.head(self.norm(x)), torch.stack(losses).mean()


class _Block(nn.Module):
    def __init__(self, moe: MoE, ranks: ProcessGroup) -> None:
        super().__init__()
        width = moe.config.hidden_size
        self.heads = width // 64 if width % 64 == 0 else 1
        self.ranks = ranks
        self.attention_norm = nn.RMSNorm(width)
        self.moe_norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.moe = moe

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        update, routing = self.moe(self.moe_norm(x), return_routing=True)
        loss = _Z_WEIGHT * routing.z_loss()
        if not self.moe.config.router.selection_bias:
            loss = loss + _BALANCE_WEIGHT * routing.balance_loss(self.ranks)
        return x + update, loss
