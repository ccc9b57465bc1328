"""What a training loop must do differently when ranks hold different experts."""

from ep_moe.training.checkpoint import load_checkpoint, save_checkpoint
from ep_moe.training.clipping import clip_grad_norm_

__all__ = ["clip_grad_norm_", "load_checkpoint", "save_checkpoint"]
