"""What `accelerate/` relies on in accelerate, and in the models and the torch that it prepares."""

from ep_moe.integrations.private import PrivateNames

ACCELERATE = PrivateNames(
    "accelerate",
    "1.16.0",
    members={
        "accelerate:Accelerator": (
            "_prepare_deepspeed",
            "_prepare_fsdp2",
            "clip_grad_norm_",
            "get_state_dict",
            "load_state",
            "prepare_model",
            "prepare_optimizer",
            "save_model",
            "save_state",
        ),
    },
    attributes={
        "accelerate.accelerator": ("_models", "_optimizers"),
        "accelerate.utils.dataclasses": ("_no_split_modules",),
    },
)
