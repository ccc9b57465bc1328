import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class InterpretedCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no compiled operator for a CPU."""

    @classmethod
    def get_cpu_architecture(cls):
        """On an architecture that it knows, vLLM would use compiled operators for its GEMMs and collectives."""
        return CpuArchEnum.OTHER

    @classmethod
    def supports_eplb(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "interpreted_cpu.attention.PlainBackend"

    @classmethod
    def get_device_communicator_cls(cls):
        return "interpreted_cpu.communicator.Communicator"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The engine runs eagerly, with no warm-up and with a small cache, whatever a script written for GPUs asks."""
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.cache_config.kv_cache_memory_bytes = vllm_config.cache_config.kv_cache_memory_bytes or 2**27
        backend = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # On a CPU vLLM would spawn its engine, and one more process for a lone worker. Each would import everything.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.parallel_config.distributed_executor_backend = backend
        vllm_config.parallel_config.worker_cls = "interpreted_cpu.worker.Worker"
