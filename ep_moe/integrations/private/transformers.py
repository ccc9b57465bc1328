"""What `transformers/` relies on in transformers, PEFT and TRL, and what it patches there.

Each feature checks its own list as it starts, so a rename stops only that feature. A test compares the lists with our
source.

The patches:

- Importing the integration adds a module-registration hook to torch, which sees every module that takes another in.
  PEFT has no registry for what wraps a parameter. And a program may load a model with `experts_implementation="ep_moe"`
  and call `get_peft_model` with no call of ours between, so there is no later moment at which to add the hook. It acts
  only where a PEFT model takes in experts of ours.
- The first adapter on our experts wraps PEFT's `hotswap_adapter_from_state_dict`, for the rest of the process.
- `extend_class` gives a subclass to each module of experts, to the models around them, and to PEFT's model, tuner and
  wrappers. The `Trainer` gives one to its loaders' batch samplers.
- A spread model's `save_pretrained` raises.
- While `from_pretrained` loads, transformers' `is_fsdp_enabled` says no.
- While the `Trainer` is built, transformers' `Accelerator` is ours, and TRL's `create_model_from_path`,
  `prepare_fsdp` and `prepare_deepspeed` keep a reference model spread.
- TRL's `VLLMGeneration`, once the `Trainer` holds it, reads the weights from `whole_weights`.
- While it trains, transformers' `deepspeed_load_checkpoint` does nothing.
- For the length of a step, the `Trainer` replaces each family's `load_balancing_loss_func`, and its accelerator's
  gathers. Within their `with` blocks, the tools of `routing/` replace `generate` and the checkpoint functions.
"""

from ep_moe.integrations.private import PrivateNames

_TRANSFORMERS = "transformers", "5.17.0 and 5.27.1"

EXPERTS = PrivateNames(
    *_TRANSFORMERS,
    members={"transformers:PreTrainedConfig": ("_experts_implementation",)},
    attributes={"transformers.integrations.moe": ("_apply_gate",)},
)
LOADING = PrivateNames(
    *_TRANSFORMERS,
    members={"transformers:PreTrainedModel": ("_from_config", "_keys_to_ignore_on_load_missing")},
    attributes={"transformers.modeling_utils": ("_raise_exceptions_for_missing_entries",)},
)
EXPORT = PrivateNames(
    *_TRANSFORMERS,
    members={"transformers:PreTrainedModel": ("_hf_peft_config_loaded", "_keys_to_ignore_on_save")},
    attributes={"transformers.core_model_loading": ("_weight_conversions",)},
)
GENERATION = PrivateNames(
    *_TRANSFORMERS,
    members={
        "transformers:GenerationMixin": ("_update_model_kwargs_for_generation",),
        "transformers:PreTrainedConfig": ("_attn_implementation",),
        "transformers:PreTrainedModel": ("_can_compile_fullgraph",),
    },
    attributes={},
)
ROUTING = PrivateNames(
    *_TRANSFORMERS,
    members={},
    attributes={"transformers.modeling_utils": ("_gradient_checkpointing_func",)},
)
TRAINER = PrivateNames(
    *_TRANSFORMERS,
    members={
        # Our Trainer overrides all of these but `_prepare_inputs`.
        "transformers:Trainer": (
            "_clip_grad_norm",
            "_get_dataloader",
            "_get_grad_norm",
            "_get_num_items_in_batch",
            "_load_best_model",
            "_load_from_checkpoint",
            "_load_optimizer_and_scheduler",
            "_maybe_log_save_evaluate",
            "_prepare_inputs",
            "_save_optimizer_and_scheduler",
            "_validate_args",
            "_wrap_model",
        ),
        "transformers.optimization:Adafactor": ("_rms",),
    },
    attributes={},
)
TRL = PrivateNames(
    "trl",
    "1.21.0",
    members={},
    attributes={"trl.trainer.sft_trainer": ("_metrics", "_total_train_tokens")},
)
TRL_ROLLOUTS = PrivateNames(
    "trl",
    "1.21.0",
    members={"trl.generation.vllm_generation:VLLMGeneration": ("_iter_named_params",)},
    attributes={},
)
PEFT = PrivateNames(
    "peft",
    "0.22.0",
    members={
        "peft:LoraModel": ("_create_and_replace", "_inject_parameters", "_prepare_model"),
        "peft.tuners.lora:ParamWrapper": ("_check_forward_args", "_load_from_state_dict"),
    },
    attributes={"peft.utils.hotswap": ("_orig_mod",)},
)

# Nothing checks these, for the reasons given.
UNCHECKED = {
    "_apply_post_expert_norm": "Only later releases of transformers have it, and calling it raises if it is missing.",
    "_commit_hash": "Only earlier releases of transformers have it, and an export can do without it.",
    "_is_autoep_layer": "It marks DeepSpeed's layers. Without it, an export raises for the weights that it lacks.",
    "_internal_call": "transformers passes it to `save_model` by keyword, so another name raises.",
    **dict.fromkeys(
        (
            "_C",
            "_autograd",
            "_backward_hooks",
            "_backward_pre_hooks",
            "_forward_hooks",
            "_forward_pre_hooks",
            "_get_default_store",
            "_is_fwd_grad_enabled",
            "_modules",
            "_parameters",
            "_pytree",
            "_top_saved_tensors_default_hooks",
        ),
        "It is torch's, and reading it raises if it is missing.",
    ),
}
