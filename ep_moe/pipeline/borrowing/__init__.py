"""The pipeline's two steps for borrowed experts: planning the loans, and running those experts."""
