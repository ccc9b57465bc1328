"""Quantized checkpoints as their libraries write them: the config, the keys and the order of the bits."""
