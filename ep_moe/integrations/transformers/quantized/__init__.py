"""The keys and the files of a quantized checkpoint."""
