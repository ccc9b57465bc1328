"""What a training loop must do differently when ranks hold different experts."""

from ep_moe.training.checkpoint import load_checkpoint, save_checkpoint
from ep_moe.training.clipping import clip_grad_norm_
from ep_moe.training.initialization import initialize
from ep_moe.training.load import LoadMeter
from ep_moe.training.muon import Muon
from ep_moe.training.rebalancing import rebalance

__all__ = ["LoadMeter", "Muon", "clip_grad_norm_", "initialize", "load_checkpoint", "rebalance", "save_checkpoint"]
