"""The pipeline's steps for borrowed experts: planning the loans, and running those experts."""
