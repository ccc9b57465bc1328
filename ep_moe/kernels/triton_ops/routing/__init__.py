"""Choosing each token's experts, and each assignment's slot."""
