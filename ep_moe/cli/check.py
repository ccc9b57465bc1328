"""Run a layer forward and backward across the ranks, and compare it with the fp64 oracle."""

import argparse
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe import reference
from ep_moe.cli import ranks, report
from ep_moe.cli.configs.config_file import load_config
from ep_moe.cli.measuring import layers
from ep_moe.cli.options import add_rank_arguments
from ep_moe.cli.ranks import Rank
from ep_moe.config import MoEConfig
from ep_moe.layer.moe import MoE

_NEAR_TIES = 0.01  # This share of the tokens may get other experts from fp32 scores than from fp64 ones.
_IN_FP8 = 0.1  # The oracle does not quantize.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_arguments(parser, tokens=256)
    add_rank_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return ranks.run_on_ranks(functools.partial(_check, load_config(args.config), args), args)


def _check(config: MoEConfig, args: argparse.Namespace, rank: Rank) -> int:
    if rank.is_first:
        print(f"Checking {args.config} with {args.tokens} tokens a rank on {rank.setting}", flush=True)
    layer = layers.random_layer(config, rank, args)
    if rank.is_first:
        print(f"The transport is {type(layer.transport).__name__}", flush=True)
    by_rank = rank.gather(_errors(layer, args.tokens, rank))
    link = layers.describe_link(layer)
    if rank.is_first and link is not None:
        print(link, flush=True)
    rows, tolerance = [], _IN_FP8 if config.precision == "fp8" else reference.TOLERANCE[rank.dtype]
    for name in by_rank[0]:
        error, worst_rank = max((errors[name], -number) for number, errors in enumerate(by_rank))
        limit = _NEAR_TIES if name == "tokens routed otherwise" else tolerance
        rows.append([name, f"{error:.1e}", f"{limit:.0e}", -worst_rank, "ok" if error <= limit else "FAILED"])
    passed = all(row[-1] == "ok" for row in rows)
    if rank.is_first:
        print(report.table(["", "relative error", "limit", "worst rank", ""], rows))
        print("PASSED" if passed else "FAILED", flush=True)
    return 0 if passed else 1


def _errors(layer: MoE, tokens: int, rank: Rank) -> dict[str, float]:
    x, grad = torch.randn(2, tokens, layer.config.hidden_size, device=rank.device, dtype=rank.dtype).unbind()
    out, routing = layer(x.requires_grad_(), return_routing=True)

    state = layer.state_dict()
    exact = {name: t.double().requires_grad_() for name, t in state.items() if not name.startswith("experts.")}
    exact_x = x.detach().double().requires_grad_()
    ids, weights = reference.route(exact_x, exact, layer.config)
    same = (ids.sort().values == routing.ids.sort().values).all(1)
    grad = grad * same[:, None]
    out.backward(grad)

    sent = reference.through_fp8(exact_x) if layer.transport is not None and layer.transport.fp8 else exact_x
    (want, grad_x, grad_weights), expert_errors = _exact_experts(layer, rank, sent, ids, weights, grad.double())
    shared = reference.shared_expert(exact_x, exact, layer.config)
    torch.autograd.backward([exact_x, weights, shared], [grad_x, grad_weights, grad.double()])
    pairs: dict[str, Any] = {"output": (out[same], (want + shared)[same]), "gradient of x": (x.grad, exact_x.grad)}
    pairs |= {
        f"gradient of {name}": (p.grad, exact[name].grad) for name, p in layer.named_parameters() if name in exact
    }
    errors = {name: reference.relative_error(*pair) for name, pair in pairs.items()}
    return {"tokens routed otherwise": 1 - float(same.float().mean()), **errors, **expert_errors}


def _exact_experts(layer: MoE, rank: Rank, *mine: Tensor) -> tuple[list[Tensor], dict[str, float]]:
    """The oracle, one local expert at a time so that any layer fits, on all ranks' `x`, `ids`, `weights` and `grad`.

    Returns this rank's output and the gradients of its `x` and `weights`, and the errors of its experts' gradients.
    """
    x, ids, weights, grad = (_from_all_ranks(tensor.detach(), rank) for tensor in mine)
    totals = [torch.zeros_like(tensor) for tensor in (x, x, weights)]
    parameters = dict(layer.experts.named_parameters())
    errors = {f"gradient of {name}": 0.0 for name in parameters}
    for local, expert in enumerate(layer.local_experts):
        rows = (ids == expert).any(1)
        exact = {name: p[local, None].detach().double().requires_grad_() for name, p in parameters.items()}
        its_x, its_weights = x[rows].requires_grad_(), weights[rows].requires_grad_()
        form = {"activation": layer.config.activation, "interleaved": layer.config.interleaved}
        out = reference.experts(its_x, ids=ids[rows] - expert, weights=its_weights, **exact, **form)  # type: ignore[arg-type]
        grad_x, grad_weights, *grads = torch.autograd.grad(out, [its_x, its_weights, *exact.values()], grad[rows])
        for total, term in zip(totals, (out.detach(), grad_x, grad_weights), strict=True):
            total[rows] += term
        for name, parameter, want in zip(errors, parameters.values(), grads, strict=True):
            assert parameter.grad is not None
            errors[name] = max(errors[name], reference.relative_error(parameter.grad[local], want[0]))
    for total in totals:
        dist.all_reduce(total, group=rank.group)
    return [total.chunk(rank.group.size())[rank.group.rank()] for total in totals], errors


def _from_all_ranks(tensor: Tensor, rank: Rank) -> Tensor:
    parts = [tensor.new_empty(tensor.shape) for _ in range(rank.group.size())]
    dist.all_gather(parts, tensor.contiguous(), group=rank.group)
    return torch.cat(parts)
