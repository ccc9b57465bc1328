"""The experts' GEMMs in plain Triton, and the tile scheduler that all GEMMs share."""
