"""Helpers around `torch.distributed` that know nothing of experts."""
