"""Choosing experts for tokens."""
