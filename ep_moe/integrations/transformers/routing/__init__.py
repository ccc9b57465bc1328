"""Steering a model's own routers: skipping padding, and recording and replaying their choices."""
