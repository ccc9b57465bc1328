"""A platform on which the Python of vLLM's GPU wheel runs on a CPU, unedited.

The model runner is the one that GPUs use, with its Triton kernels in Triton's interpreter. So scheduling, sampling,
EPLB and the capture of routed experts are all vLLM's own. Plain torch stands in for its compiled operators.
"""


def platform_name():
    return "interpreted_cpu.platform.InterpretedCpu"
