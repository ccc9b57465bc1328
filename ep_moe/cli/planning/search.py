"""Choosing the first settings that fit, from the fastest to those that change the model's results."""

from collections.abc import Iterator

from ep_moe.cli.planning.blueprint import Blueprint
from ep_moe.cli.planning.rehearsal import Rehearsal
from ep_moe.cli.planning.terms import Cluster, Plan, Settings, Workload, equal_shares
from ep_moe.integrations import fsdp


def choose(blueprint: Blueprint, cluster: Cluster, workload: Workload, quantize: str | None) -> Plan:
    """With `quantize`, only that format is tried."""
    *candidates, leanest = _candidates(blueprint, cluster, workload, quantize)
    for work, settings in candidates:
        # A rehearsal takes seconds, so settings are passed over as soon as their weights rule them out.
        if blueprint.least_expert_bytes(settings.quantize or blueprint.stored_format) > cluster.gpus * cluster.room:
            continue
        rehearsal = Rehearsal(blueprint, cluster, work, settings)
        if rehearsal.footprint().peak > cluster.room:
            continue
        footprint = rehearsal.run()
        if footprint.peak <= cluster.room:
            return Plan(work, settings, footprint, fits=True)
    footprint = Rehearsal(blueprint, cluster, *leanest).run()
    return Plan(*leanest, footprint, fits=footprint.peak <= cluster.room)


def _candidates(
    blueprint: Blueprint, cluster: Cluster, workload: Workload, quantize: str | None
) -> Iterator[tuple[Workload, Settings]]:
    formats: list[str | None] = [None]
    if workload.job != "full" and blueprint.stored_format is None:
        formats = [quantize] if quantize else [None, *blueprint.packable_formats]
    for format_name in formats:
        if workload.job == "inference":
            for halvings in range(workload.sequences.bit_length() if workload.may_shrink else 1):
                yield workload._replace(sequences=workload.sequences >> halvings), Settings(cluster.gpus, format_name)
            continue
        for recompute in (False, True):
            yield workload, Settings(cluster.gpus, format_name, recompute=recompute)
            is_packed = workload.job == "lora" and (format_name or blueprint.stored_format)
            if cluster.gpus > 1 and (fsdp.TAKES_PACKED_WEIGHTS or not is_packed):
                ep = equal_shares(cluster.gpus, blueprint.expert_counts)
                yield workload, Settings(ep, format_name, fsdp=True, recompute=recompute)
