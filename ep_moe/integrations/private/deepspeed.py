"""What `deepspeed/` and `guards.py` rely on in DeepSpeed."""

from ep_moe.integrations.private import PrivateNames

DEEPSPEED = PrivateNames(
    "deepspeed",
    "0.19.8 and 0.20.4",
    members={
        "deepspeed.runtime.engine:DeepSpeedEngine": (
            "_configure_expert_parallel",  # This one is replaced on the class itself, when the integration loads.
            "_configure_optimizer",
            "_do_optimizer_sanity_check",
            "_take_model_step",
            "clip_fp32_gradients",
            "load_module_state_dict",
            "save_16bit_model",
            "save_checkpoint",
            "zero_contiguous_gradients",
        ),
        "deepspeed.module_inject.auto_ep_layer:AutoEPMoELayer": ("_finalize_output", "_forward"),
        "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer": ("unscale_and_clip_grads",),
        "deepspeed.utils.groups": (
            "_create_expert_and_data_parallel",
            "_get_expert_data_parallel_group",
            "_get_expert_parallel_group",
            "_get_expert_parallel_group_dict",
        ),
    },
    attributes={
        "deepspeed.runtime.engine": (
            "_config",
            "_manual_backward_expected",
            "client_lr_scheduler",
            "deepspeed_moe",
            "has_moe_layers",
            "param_names",
            "set_deepspeed_parallelism",
            "torch_autocast_z0_gradscaler",
        ),
        "deepspeed.moe.utils": ("allreduce", "group_name"),
        "deepspeed.runtime.fp16.unfused_optimizer": ("_global_grad_norm", "fp16_groups", "loss_scale_config"),
        "deepspeed.runtime.zero.partition_parameters": ("ds_id", "ds_shape"),
        "deepspeed.runtime.zero.stage_1_and_2": (
            "_hp_optimizer_states_linked",
            "bit16_groups",
            "single_partition_of_fp32_groups",
        ),
        "deepspeed.utils.mixed_precision_linkage": ("_hp_mapping",),
        "torch.nn.modules.module": ("_metadata",),
        "torch.optim.lr_scheduler": ("_opt_called",),
    },
)
