"""Generating text with all ranks in step."""
