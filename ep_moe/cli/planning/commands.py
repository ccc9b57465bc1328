"""The command line that runs a plan."""

import shlex

from ep_moe.cli.planning.terms import Cluster, Plan


def verb_arguments(model: str, text: str, cluster: Cluster, plan: Plan) -> list[str]:
    """Those of `ep-moe`, whatever launches it."""
    workload = plan.workload
    settings = plan.settings
    options: dict[str, object]
    if workload.job == "inference":
        arguments = ["run", model]
        options = {"--batch-size": workload.sequences, "--max-new-tokens": workload.new_tokens}
    else:
        arguments = ["train", model]
        options = {
            "--text": text,
            "--batch": cluster.gpus * workload.sequences,
            "--length": workload.length,
            "--lora": workload.job == "lora" and workload.lora_rank,
            "--ep": settings.ep != cluster.gpus and settings.ep,
            "--fsdp": settings.fsdp,
            "--recompute": settings.recompute,
        }
    for flag, value in (options | {"--quantize": settings.quantize}).items():
        if value:
            arguments += [flag] if value is True else [flag, str(value)]
    return arguments


def command_line(model: str, text: str, cluster: Cluster, plan: Plan) -> str:
    """Across machines, the shell's `HEAD` names one that all can reach."""
    if cluster.gpus == 1:
        launcher = "ep-moe"
    elif cluster.nodes == 1:
        launcher = f"torchrun --standalone --nproc-per-node {cluster.gpus} -m -- ep_moe"
    else:
        sizes = f"--nnodes {cluster.nodes} --nproc-per-node {cluster.gpus // cluster.nodes}"
        launcher = f'torchrun {sizes} --rdzv-backend c10d --rdzv-endpoint "$HEAD" -m -- ep_moe'
    return f"{launcher} {shlex.join(verb_arguments(model, text, cluster, plan))}"
