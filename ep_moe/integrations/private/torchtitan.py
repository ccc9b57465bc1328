"""What `torchtitan.py` relies on in torchtitan."""

from ep_moe.integrations.private import PrivateNames

TORCHTITAN = PrivateNames(
    "torchtitan",
    "0.4.0",
    members={
        "torchtitan.distributed.spmd_types": ("spmd_sparse_mesh",),
        "torchtitan.models.common.moe:RoutedExperts": ("forward", "remat_region_name", "remat_should_recompute"),
    },
    attributes={},
)
