"""Drop-in replacements for the operators of other MoE libraries."""
