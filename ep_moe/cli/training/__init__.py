"""The parts of `ep-moe train`."""
