"""The parts of `ep-moe bench` and `ep-moe check`."""
