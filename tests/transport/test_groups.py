"""What the transports make of a process group: its backends, NCCL's SMs, and its nodes."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ep_moe import AllToAll, MoE, MoEConfig, StaticAllToAll, TwoLevelAllToAll, simulate
from ep_moe.distributed import collective
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport import choice
from ep_moe.transport.collective_waves import nccl_sms
from ep_moe.transport.lone import LoneRank
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.wave_count import Sizes

QWEN3_235B = Sizes(tokens=8192, top_k=8, hidden=4096, intermediate=1536, itemsize=2, fp8=False)


def test_a_group_that_is_named_nccl_but_has_gloo_too_takes_cpu_tokens():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    try:
        group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)  # as for "cpu:gloo,cuda:nccl"
        assert group.name() == "nccl"
        layer = MoE(MoEConfig(16, 8, 4, 2), group)
        whole = MoE(layer.config)
        whole.load_state_dict(dict(layer.state_dict()))
        x = torch.randn(3, 16)
        with pytest.raises(ValueError, match=r"rank 0: x must be \[..., 16\]"):
            layer(x[:, :5])
        torch.testing.assert_close(layer(x), whole(x))
    finally:
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        dist.destroy_process_group()


class NcclGroup:
    """Its backend has only the options that a test gives it."""

    def __init__(self, **backend):
        self.backend = SimpleNamespace(**backend)

    def name(self):
        return "nccl"

    def _get_backend(self, device):
        return self.backend


def test_the_nccl_backend_is_found_once_for_each_group():
    first, second = NcclGroup(), NcclGroup()
    assert collective._nccl_backend(first) is first.backend
    assert collective._nccl_backend(second) is second.backend
    assert simulate(collective._nccl_backend, 1) == [None]


def test_a_group_of_nccl_alone_takes_no_cpu_tokens():
    assert not collective.takes_cpu_tensors(NcclGroup())
    assert collective.usable_device(NcclGroup(), torch.device("cpu")).type == "cuda"


@pytest.mark.parametrize(("cap", "taken"), [(1, 1), (3, 4), (8, 8), (12, 16), (17, 32), (64, 32)])
def test_nccl_rounds_its_cap_on_sms_up_to_a_power_of_two(cap, taken, monkeypatch):
    gpu = torch.device("cuda")
    assert nccl_sms(NcclGroup(options=SimpleNamespace(config=SimpleNamespace(max_ctas=cap))), gpu, 132) == taken
    monkeypatch.setenv("NCCL_MAX_NCHANNELS", str(cap))
    assert nccl_sms(NcclGroup(), gpu, 132) == taken


@contextlib.contextmanager
def launched(sizes, rank, monkeypatch):
    """This process as one rank of a torchrun with nodes of these `sizes`. Its group joins nobody."""
    node, local_rank = [(node, local) for node, size in enumerate(sizes) for local in range(size)][rank]
    variables = dict(GROUP_WORLD_SIZE=len(sizes), GROUP_RANK=node, LOCAL_WORLD_SIZE=sizes[node], LOCAL_RANK=local_rank)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=sum(sizes))
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def test_all_ranks_choose_one_transport_on_nodes_of_any_sizes(monkeypatch):
    for sizes in [*itertools.product([1, 2, 3], repeat=3), (3, 1), (2, 2), (2, 3, 2, 1)]:
        choices = set()
        for rank in range(sum(sizes)):
            with launched(sizes, rank, monkeypatch) as group:
                transport = MoE(MoEConfig(8, 8, 9, 2), group, device="meta").transport
            choices.add((getattr(transport, "ranks_per_node", None), transport.crosses_network))
        assert len(choices) == 1, sizes
        if len(set(sizes)) == 1 and sizes[0] > 1:
            assert choices == {(sizes[0], True)}


@pytest.mark.parametrize("kind", [AllToAll, StaticAllToAll])
def test_the_same_eight_ranks_take_waves_across_nodes_and_none_within_one(kind, monkeypatch):
    monkeypatch.setattr(kind, "spare_sms", lambda *_: 32)  # as over NCCL

    def waves(sizes, ranks=None):
        with launched(sizes, 0, monkeypatch):
            group = dist.new_group(ranks)
            transport = AllToAll(128, group) if kind is AllToAll else StaticAllToAll(128, group, QWEN3_235B.tokens)
            return transport.count_waves(QWEN3_235B, torch.device("cpu"))

    assert waves([8]) == waves([8, 8], list(range(8))) == 1
    assert waves([4, 4]) == waves([8, 8], list(range(0, 16, 2))) > 1


def test_two_levels_know_of_their_network_with_no_launcher(monkeypatch):
    monkeypatch.setattr(TwoLevelAllToAll, "spare_sms", lambda *_: 32)

    def waves(group):
        return [TwoLevelAllToAll(128, group, size).count_waves(QWEN3_235B, torch.device("cpu")) for size in (8, 4)]

    on_one_node, on_two = simulate(waves, 8)[0]
    assert on_one_node == 1 < on_two


def test_a_slow_measured_link_turns_the_overlap_on_from_the_next_call(monkeypatch):
    monkeypatch.setattr(AllToAll, "spare_sms", lambda *_: 32)

    def waves(group):
        transport = AllToAll(128, group)
        runner = ExpertRunner(ExpertOptions(), transport)
        speed = transport.handshake.speed
        sizes = (8192, 4096), (8192, 8), (16, 3072, 4096), (16, 4096, 1536)
        x, weights, w13, w2 = (torch.zeros((), dtype=torch.bfloat16).expand(size) for size in sizes)
        counts = []
        for speed.is_settled, speed.bytes_per_second in [(False, None), (True, 25e9)]:
            call = runner.admit(x, torch.zeros(8192, 8, dtype=torch.int64), weights, w13, w2, None, None)
            counts.append(call.form.signature.waves)
        return counts

    assumed, measured = simulate(waves, 8)[0]
    assert assumed == 1 < measured


@pytest.mark.parametrize(
    ("sizes", "has_nccl", "kind"),
    [([4], True, StreamedAllToAll), ([4], False, AllToAll), ([1], True, LoneRank), ([1, 1], True, AllToAll)],
)
def test_the_default_may_stream_only_among_the_gpus_of_one_machine(sizes, has_nccl, kind, monkeypatch):
    monkeypatch.setattr(choice, "uses_nccl", lambda group, device: has_nccl)
    with launched(sizes, 0, monkeypatch) as group:
        assert type(MoE(MoEConfig(8, 8, 8, 2), group, device="meta").transport) is kind
