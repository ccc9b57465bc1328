"""What `megatron.py` relies on in Megatron-Core."""

from ep_moe.integrations.private import PrivateNames

MEGATRON = PrivateNames(
    "megatron-core",
    "0.21.0",
    members={
        "megatron.core.transformer.moe.moe_layer:MoELayer": (
            "combine",
            "dispatch",
            "postprocess",
            "preprocess",
            "routed_experts_compute",
        ),
        "megatron.core.transformer.module:MegatronModule": ("_load_from_state_dict", "sharded_state_dict"),
    },
    attributes={
        "megatron.core.distributed.distributed_data_parallel": ("allreduce",),
        "megatron.core.transformer.moe.experts": ("singleton_local_shards",),
        "megatron.core.transformer.moe.moe_layer": ("backward_dw",),
    },
)
