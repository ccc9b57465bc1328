"""The parts of `ep-moe plan`."""
