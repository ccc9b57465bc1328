"""What a release promised: its names still take its arguments, and its files still open.

Never edit or regenerate a stored file in `released/`. A name leaves names.json only with a row in CHANGELOG.md.
"""

import inspect
import json
import pkgutil
from pathlib import Path
from typing import Unpack

import pytest
import torch

from ep_moe import GeGLU, MoE, MoEConfig, Placement, RouterConfig, SharedExpertConfig, SwiGLU, TransportConfig
from ep_moe.cli.configs.config_file import load_config
from ep_moe.integrations.host_options import HostOptions
from ep_moe.testing import on_ranks
from ep_moe.training import load_checkpoint
from ep_moe.training.load import read_record

RELEASED = Path(__file__).parents[1] / "released"
NAMES = json.loads((RELEASED / "names.json").read_text())


@pytest.mark.parametrize("module_name", NAMES)
def test_public_names_keep_their_parameters(module_name):
    for host in {"transformers", "deepspeed", "megatron", "torchtitan"}.intersection(module_name.split(".")):
        pytest.importorskip(host)
    module = pkgutil.resolve_name(module_name)
    assert set(module.__all__) == set(NAMES[module_name]), "names.json lists what the user docs promise"
    for name, parameters in NAMES[module_name].items():
        if parameters is not None:
            positional, _, keywords = (part.split() for part in parameters.partition("*"))
            today = inspect.signature(getattr(module, name)).parameters
            assert [p for p in today if today[p].kind != today[p].KEYWORD_ONLY][: len(positional)] == positional, name
            takes_options = "options" in today and today["options"].annotation == Unpack[HostOptions]
            assert set(keywords) <= {*today, *(HostOptions.__annotations__ if takes_options else ())}, name


@pytest.mark.parametrize(
    ("version", "transport", "added"),
    [
        ("v1", TransportConfig("static", 16, 2), {}),
        ("v2", TransportConfig("static", 16, 2, max_imbalance=1.5), {}),
        ("v3", TransportConfig("auto", 16, 2, max_imbalance=1.5), dict(invariant=True, precision="fp8")),
        ("v4", TransportConfig("auto", 16, 2, max_imbalance=1.5, borrow=True), dict(invariant=True, precision="fp8")),
    ],
)
def test_a_config(version, transport, added):
    router, shared = RouterConfig("sigmoid", selection_bias=True), SharedExpertConfig(2, gated=True)
    options = dict(activation=SwiGLU(1.702, 7.0, 1.0), transport=transport, expert_bias=True, **added)
    assert load_config(str(RELEASED / version / "config.toml")) == MoEConfig(
        4, 2, 3, 2, router, shared_expert=shared, **options
    )


def test_a_config_with_another_kind_of_activation():
    assert load_config(str(RELEASED / "v4/geglu.toml")) == MoEConfig(4, 2, 3, 2, activation=GeGLU("tanh"))


def test_a_version_1_placement_and_load_record():
    assert Placement.load(RELEASED / "v1/placement.json") == Placement([[2, 0], [1, 2]])
    assert read_record(RELEASED / "v1/load.json")["experts"].tolist() == [5, 0, 11]


@pytest.mark.parametrize("version", ["v1", "v2"])
@on_ranks(1, 3)
def test_a_checkpoint(group, version):
    """Saved under that placement. Expert e holds e + 1, the rest 9, and each momentum is its negative."""
    layer = MoE(load_config(str(RELEASED / "v1/config.toml")), group)
    optimizer = torch.optim.SGD(layer.parameters())
    assert load_checkpoint(RELEASED / version / "checkpoint", layer, optimizer, group=group) == {"step": 7}
    assert optimizer.param_groups[0]["momentum"] == 0.5
    for name, parameter in layer.named_parameters():
        want = [expert + 1 for expert in layer.local_experts] if name.startswith("experts") else 9
        assert (parameter.movedim(0, -1) == torch.tensor(want)).all()
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], -parameter)
