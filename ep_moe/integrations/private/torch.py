"""What `ddp.py`, `fsdp.py` and `guards.py` rely on in torch."""

from ep_moe.integrations.private import PrivateNames

_TESTED = "2.11 to 2.15"

DDP = PrivateNames(
    "torch",
    _TESTED,
    members={
        "torch": ("_disable_dynamo",),
        "torch.autograd:Variable": ("_execution_engine",),
        "torch.nn.parallel.distributed": ("_find_tensors",),
        "torch.nn.parallel.distributed:DistributedDataParallel": (
            "_active_ddp_module",
            "_check_global_requires_backward_grad_sync",
            "_set_params_and_buffers_to_ignore_for_model",
        ),
    },
    attributes={
        "torch.nn.modules.module": ("_modules", "_parameters"),
        "torch.nn.parallel.distributed": (
            "_ddp_params_and_buffers_to_ignore",
            "_module_parameters",
            "parameters_to_ignore",
            "require_backward_grad_sync",
        ),
    },
)

FSDP = PrivateNames(
    "torch",
    _TESTED,
    members={"torch": ("_disable_dynamo",)},
    attributes={"torch.distributed.fsdp._fully_shard._fully_shard": ("_is_fsdp_managed_module",)},
)
