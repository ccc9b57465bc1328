"""Routing, transport and experts, put together."""
