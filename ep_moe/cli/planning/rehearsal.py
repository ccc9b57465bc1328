"""One rank's job, rehearsed with fake weights. The model's own code runs, so no family needs a formula."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicCache

from ep_moe.cli.planning.attention import fused_attention
from ep_moe.cli.planning.blueprint import Blueprint, fake_weights, packed_sizes
from ep_moe.cli.planning.experts import StandIns
from ep_moe.cli.planning.fsdp import FullyShardedBuffers
from ep_moe.cli.planning.ledger import Ledger
from ep_moe.cli.planning.scans import replaying_scans
from ep_moe.cli.planning.terms import Cluster, Footprint, Part, Settings, Workload
from ep_moe.integrations.transformers import decoding
from ep_moe.integrations.transformers.generation.batching import padding_limit
from ep_moe.integrations.transformers.generation.choosing import Request
from ep_moe.layer.capture import without_idle_transports
from ep_moe.layer.model import expert_parameters, expert_shards, expert_stacks

_MOMENTS = 2  # AdamW keeps two tensors for each weight.
_REAL_VALUES_PER_TOKEN = 4  # The positions of a vision-language model have up to this many coordinates.
_REAL_VALUES_ANYWAY = 1024


class Rehearsal:
    """Building it books the weights and the optimizer's state, which is quick. `run` adds a step."""

    def __init__(self, blueprint: Blueprint, cluster: Cluster, workload: Workload, settings: Settings) -> None:
        self._workload = workload
        self._settings = settings
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        tokens = workload.sequences * (workload.length + workload.new_tokens)
        self._ledger = Ledger(self._fake_mode, _REAL_VALUES_PER_TOKEN * tokens + _REAL_VALUES_ANYWAY)
        format_name = None if workload.job == "full" else settings.quantize or blueprint.stored_format

        self._base = blueprint.share(settings.ep, torch.float32 if workload.job == "full" else torch.bfloat16)
        fake_weights(self._base, self._fake_mode)
        self._stacks = expert_stacks(self._base.get_decoder())
        packed = packed_sizes(self._base, format_name) if format_name else {}
        base_weights = set(self._base.parameters())
        self._model = self._with_adapter(blueprint, cluster) if workload.job == "lora" else self._base
        self._model.train(workload.job != "inference")
        self._stand_in(self._ledger, cluster, is_packed=bool(packed))

        self._sizes = {weight: packed.get(weight, weight.nbytes) for weight in self._model.parameters()}
        self._fsdp = None
        if settings.fsdp:
            self._fsdp = FullyShardedBuffers(
                self._model, self._stacks[0], self._sizes, cluster.gpus, settings.ep, self._ledger
            )
        self._trained = [weight for weight in self._sizes if weight.requires_grad and workload.job != "inference"]
        self._book_weights(base_weights)

    def footprint(self) -> Footprint:
        """Of all that has been booked so far."""
        return self._ledger.footprint()

    def run(self) -> Footprint:
        with self._ledger, fused_attention(), replaying_scans(self._model, self._ledger):
            if self._workload.job == "inference":
                self._prefill()
            else:
                self._train()
        return self.footprint()

    def _stand_in(self, ledger: Ledger, cluster: Cluster, is_packed: bool) -> None:
        stand_ins = StandIns(ledger, cluster, self._workload.imbalance, is_packed)
        for shard in expert_shards(self._base).values():
            vars(shard)["run"] = functools.partial(stand_ins.run, shard)

    def _with_adapter(self, blueprint: Blueprint, cluster: Cluster) -> nn.Module:
        from ep_moe.cli.training import adapter  # This imports PEFT, which is optional.

        if blueprint.adapter_targets is None:  # Finding them takes a forward and a backward.
            scratch = self._ledger.blank()
            self._stand_in(scratch, cluster, is_packed=False)
            with scratch, fused_attention(), replaying_scans(self._base, scratch):
                blocks = itertools.chain(*self._stacks)
                blueprint.adapter_targets = adapter.choose_targets(self._base, blocks, self._workload.length)
        with torch.device("meta"):
            model = adapter.add_adapter(self._base, blueprint.adapter_targets, self._workload.lora_rank)
        fake_weights(model, self._fake_mode)
        return model

    def _book_weights(self, base_weights: set[Tensor]) -> None:
        ledger = self._ledger
        experts = expert_parameters(self._model)
        ranks = self._fsdp.ranks_by_weight() if self._fsdp else {}
        for buffer in self._model.buffers():
            ledger.entry_of(buffer).part = Part.DENSE
        shares = {weight: nbytes // ranks.get(weight, 1) for weight, nbytes in self._sizes.items()}
        for weight, nbytes in shares.items():
            entry = ledger.entry_of(weight)
            entry.nbytes = nbytes
            entry.part = Part.EXPERTS if weight in experts else Part.DENSE
            if weight not in base_weights:
                entry.part = Part.ADAPTER
        # Before it shards the model, the command tries it on one token, for which autocast copies what is trained.
        copies = sum(weight.numel() for weight in self._trained) * torch.bfloat16.itemsize
        unsharded = ledger.hold(Part.HOST, sum(self._sizes.values()) - sum(shares.values()))
        ledger.release(ledger.hold(Part.ACTIVATIONS, copies), unsharded)
        # Only a weight with a gradient gets moments, and before the step that is sure only of the experts.
        self._moments = ledger.hold(Part.OPTIMIZER, _MOMENTS * sum(shares[w] for w in self._trained if w in experts))
        if not self._fsdp:  # DDP's buckets are a second copy of the dense gradients.
            ledger.hold(Part.HOST, sum(weight.nbytes for weight in self._trained if weight not in experts))

    def _train(self) -> None:
        """As `train_loop.py` does."""
        ledger = self._ledger
        if self._settings.recompute:
            for block in self._stacks[0]:
                vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self._settings.ep > 1:
            for weight in expert_parameters(self._model):
                if weight.requires_grad:
                    weight.register_hook(lambda gradient: gradient / self._settings.ep)
        reached: set[Tensor] = set()
        for weight in self._trained:
            weight.register_post_accumulate_grad_hook(reached.add)
        self._loss().backward()
        if self._fsdp:
            self._fsdp.end_backward()
        for weight in self._trained:
            if weight.grad is not None:
                ledger.entry_of(weight.grad).part = Part.GRADIENTS
        updated_bytes = sum(ledger.entry_of(weight).nbytes for weight in reached)
        self._moments.nbytes = _MOMENTS * updated_bytes
        ledger.hold(Part.UPDATE, updated_bytes)  # On a GPU, torch's AdamW takes the roots of all moments at once.

    def _loss(self) -> Tensor:
        tokens = torch.zeros(self._workload.sequences, self._workload.length, dtype=torch.int64)
        inputs = {}
        if self._workload.job == "lora" and len(tokens) > 1:  # Records differ in length, so a batch of them is padded.
            inputs["attention_mask"] = torch.ones_like(tokens)
            inputs["attention_mask"][-1, -1] = 0
        with self._booking_logits():
            with torch.autocast("cpu", torch.bfloat16):
                logits = self._model(tokens, use_cache=False, **inputs).logits
            if self._fsdp:
                self._fsdp.end_forward()
            return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())

    @contextmanager
    def _booking_logits(self) -> Iterator[None]:
        """All that is allocated from the head's forward until its backward has ended belongs to the logits."""

        def enter(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            self._ledger.part = Part.LOGITS
            if args[0].requires_grad:
                args[0].register_hook(lambda _: setattr(self._ledger, "part", Part.ACTIVATIONS))

        with self._base.get_output_embeddings().register_forward_pre_hook(enter):
            yield

    @torch.no_grad()
    def _prefill(self) -> None:
        """A decode step needs less, apart from a cache that grows."""
        workload = self._workload
        model = self._model
        request = Request(model, dict(max_new_tokens=workload.new_tokens, do_sample=False))
        is_static = decoding._unsupported_reason(model, request.trial.inputs) is None
        full_length = workload.length + workload.new_tokens
        prompt = [1] * workload.length
        prompts = [prompt] * workload.sequences
        if len(prompts) > 1 and full_length <= padding_limit(model, request.trial.inputs):  # Prompts differ in length.
            prompts[-1] = prompt[1:] or prompt
        prepared = request.prepare(prompts)
        inputs = prepared.inputs
        with ExitStack() as stack:
            if is_static:
                cache = decoding._static_cache(model, full_length + -full_length % decoding._CACHE_BLOCK)
                inputs = {name: cache if isinstance(value, DynamicCache) else value for name, value in inputs.items()}
                stack.enter_context(without_idle_transports(model))
            stack.enter_context(self._booking_logits())
            decoder = decoding.Decoder(model, inputs, full_length)
            decoder.prefill(prepared.input_ids).float()
        cached = {self._ledger.entry_of(tensor) for tensor in _cached_tensors(decoder.inputs)}
        for entry in cached:
            entry.part = Part.CACHE
        if not is_static:
            self._ledger.hold(
                Part.CACHE, sum(entry.nbytes for entry in cached) * workload.new_tokens // workload.length
            )


def _cached_tensors(inputs: dict[str, Any]) -> list[Tensor]:
    layers = [vars(layer) for value in inputs.values() if isinstance(value, Cache) for layer in value.layers]
    return [value for value in tree_leaves(layers) if isinstance(value, Tensor)]
