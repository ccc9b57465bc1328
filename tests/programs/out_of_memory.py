"""Under torchrun: the experts run out of memory on both ranks, then on one, and each time the caller tries again."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ep_moe import AllToAll, expert_parallel, fused_experts

dist.init_process_group("gloo")
group = dist.new_group(timeout=timedelta(seconds=5))
torch.manual_seed(0)
w13, w2, transport = torch.randn(4, 16, 16), torch.randn(4, 16, 8), AllToAll(4, group)


def check(tokens, failing_ranks=()):
    def activation(rows):
        if group.rank() in failing_ranks:
            raise torch.OutOfMemoryError("in the experts")
        return rows[:, :8].relu()

    x, routing = torch.randn(tokens, 16), (torch.arange(2 * tokens).view(-1, 2) % 4, torch.ones(tokens, 2))
    mine = w13[transport.local_experts], w2[transport.local_experts]
    out = expert_parallel(x, *mine, *routing, transport, activation=activation)
    torch.testing.assert_close(out, fused_experts(x, w13, w2, *routing, activation=activation))


with pytest.raises(torch.OutOfMemoryError):
    check(40, failing_ranks=(0, 1))
check(4)
print("retried after all failed")

with pytest.raises(torch.OutOfMemoryError if group.rank() == 1 else RuntimeError):
    check(40, failing_ranks=(1,))
with pytest.raises(RuntimeError, match="out of step; restart the job" if group.rank() == 1 else None):
    check(4)
print("stopped after one failed")
dist.barrier()
dist.destroy_process_group()
