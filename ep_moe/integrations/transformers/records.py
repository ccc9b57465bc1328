"""All that ep_moe keeps on transformers' objects: one record on a model, and one on each module of experts."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ep_moe.integrations.transformers.activations import Probe
from ep_moe.integrations.transformers.exporting.origin import Origin, whereabouts_of
from ep_moe.pipeline.runner import ExpertRunner

_ATTRIBUTE = "_ep_moe"


@dataclass
class ModelRecord:
    origin: Origin | None = None
    decoding_notice: str | None = None  # The latest message on how the model decodes, which is not logged twice.
    is_generating: bool = False


@dataclass
class ExpertsRecord:
    probe: Probe | None = None  # The module's runner is right for as long as this holds.
    # Under `experts_implementation` the module is no `ExpertShard`, so its runner is here, with the `Plugin.key` that
    # it was built for.
    runner: ExpertRunner | None = None
    plugin_key: str = ""

    def probe_holds_for(self, module: nn.Module) -> bool:
        return self.probe is not None and self.probe.holds_for(module)


def model_record(model: nn.Module) -> ModelRecord:
    """Read through `vars`, since a wrapper such as PEFT's would hand out the record of the model inside it."""
    return vars(model).setdefault(_ATTRIBUTE, ModelRecord())


def origin_of(model: Any) -> Origin:
    return model_record(model).origin or Origin(*whereabouts_of(model))


def experts_record(module: nn.Module) -> ExpertsRecord:
    """Every forward calls this, so it is written for torch.compile to trace."""
    record = getattr(module, _ATTRIBUTE, None)
    if record is None:
        record = ExpertsRecord()
        setattr(module, _ATTRIBUTE, record)
    return record
