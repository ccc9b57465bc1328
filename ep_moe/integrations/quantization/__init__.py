"""Packed weights as the quantization libraries write them, for any host: the config, and the order of the bits."""
