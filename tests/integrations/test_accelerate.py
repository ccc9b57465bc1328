"""A plain accelerate loop under `accelerate launch`, with the configs that `accelerate config` writes."""

import json
import socket

import pytest
import torch
from processes import ON_CPUS, PROGRAMS, python, succeeded

pytest.importorskip("accelerate")
families = pytest.importorskip("families")

FSDP = dict(fsdp_auto_wrap_policy="TRANSFORMER_BASED_WRAP", fsdp_state_dict_type="SHARDED_STATE_DICT")
FSDP2 = FSDP | dict(fsdp_version=2, fsdp_reshard_after_forward=True, fsdp_cpu_ram_efficient_loading=True)
# accelerate itself refuses FSDP1's broadcast on CPUs.
FSDP1 = FSDP | dict(fsdp_sync_module_states=False, fsdp_cpu_ram_efficient_loading=False)
ZERO2 = dict(zero_stage=2, gradient_clipping=0.1, gradient_accumulation_steps=2, zero3_init_flag=False)
CONFIGS = {
    "ddp": (dict(distributed_type="MULTI_GPU"), "DistributedDataParallel"),
    "fsdp2": (dict(distributed_type="FSDP", fsdp_config=FSDP2), "FSDPGraniteMoeForCausalLM"),
    "fsdp1": (dict(distributed_type="FSDP", fsdp_config=FSDP1), "FSDPGraniteMoeForCausalLM"),
    "zero2": (dict(distributed_type="DEEPSPEED", deepspeed_config=ZERO2), "DeepSpeedEngine"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_loop_equals_one_process_and_resumes_with_other_shares(name, tmp_path):
    if name == "zero2":
        pytest.importorskip("deepspeed")
    model = families.tiny_model("granitemoe", num_hidden_layers=2, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    settings, kind = CONFIGS[name]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = dict(compute_environment="LOCAL_MACHINE", num_processes=2, mixed_precision="no", main_process_port=port)
    (tmp_path / "config.yaml").write_text(json.dumps(config | settings))
    launch = "-m", "accelerate.commands.launch", "--config_file", tmp_path / "config.yaml"
    output = succeeded(python(*launch, PROGRAMS / "accelerate_loop.py", tmp_path, **ON_CPUS))
    assert output.count(f"{kind} equals one process") == 2
