"""Expert-parallel Mixture-of-Experts on Triton kernels, with gradients you can check on a CPU."""

from ep_moe import integrations, training
from ep_moe.activation import GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.config import MoEConfig, RouterConfig, SharedExpertConfig, TransportConfig
from ep_moe.experts.adapters import LoraWeight
from ep_moe.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight
from ep_moe.layer.moe import MoE
from ep_moe.layout.placement import Placement
from ep_moe.layout.planning import plan_placement
from ep_moe.operators.permutation import generate_permute_indices
from ep_moe.operators.presorted import moe_experts_forward
from ep_moe.operators.reorder import TokenReorderer, indices_padding_wrapper
from ep_moe.operators.swiglu import swiglu
from ep_moe.pipeline.functions import expert_parallel, fused_experts, start_expert_parallel
from ep_moe.pipeline.phases import Phases
from ep_moe.routing.result import Routing
from ep_moe.simulation import simulate
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll
from ep_moe.transport.two_level import TwoLevelAllToAll

__version__ = "0.2.0"
__all__ = [
    "AllToAll",
    "Fp8Weight",
    "GeGLU",
    "Int4Weight",
    "LoraWeight",
    "MoE",
    "MoEConfig",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "PeerMemory",
    "Phases",
    "Placement",
    "PostClampSwiGLU",
    "ReLU2",
    "RouterConfig",
    "Routing",
    "SharedExpertConfig",
    "SiTU",
    "StaticAllToAll",
    "SwiGLU",
    "TokenReorderer",
    "TransportConfig",
    "TwoLevelAllToAll",
    "expert_parallel",
    "fused_experts",
    "generate_permute_indices",
    "indices_padding_wrapper",
    "integrations",
    "moe_experts_forward",
    "plan_placement",
    "simulate",
    "start_expert_parallel",
    "swiglu",
    "training",
]
