"""Causal attention over vLLM's paged cache, with a sliding window and sinks, in plain torch."""

import torch
from vllm.v1.attention.backends import cpu_attn


class PlainBackend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return PlainAttention

    @classmethod
    def supports_batch_invariance(cls):
        return True


class PlainAttention(cpu_attn.CPUAttentionBackendImpl):
    """The cache is `[blocks, heads, block size, 2 * head size]`, with each key before its value."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots = slot_mapping[tokens]
        block_size = kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key[tokens], value[tokens]], -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs):
        output.zero_()
        if attn_metadata is None:  # This is vLLM's run for measuring the memory.
            return output
        bounds = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(bounds[request], bounds[request + 1])
            positions = torch.arange(length)
            blocks = attn_metadata.block_table[request, positions // kv_cache.shape[2]]
            cached = kv_cache[blocks, :, positions % kv_cache.shape[2]]
            output[rows] = self._attend(query[rows], *cached.chunk(2, -1))
        return output

    def _attend(self, queries, keys, values):
        """In fp64, so that a token's rounded result all but never depends on how its sequence was cut into steps."""
        copies = queries.shape[1] // keys.shape[1]
        keys = keys.double().repeat_interleave(copies, 1)
        values = values.double().repeat_interleave(copies, 1)
        scores = self.scale * torch.einsum("qhd,khd->hqk", queries.double(), keys)
        positions = torch.arange(len(keys))
        ages = positions[len(keys) - len(queries) :, None] - positions
        window = len(keys) if self.sliding_window == -1 else self.sliding_window
        scores.masked_fill_((ages < 0) | (ages >= window), -torch.inf)
        totals = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            totals = torch.logaddexp(totals, self.sinks.double()[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - totals).exp(), values)
