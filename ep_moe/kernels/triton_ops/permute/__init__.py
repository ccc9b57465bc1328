"""Sorting assignments, and copying, summing and quantizing rows."""
