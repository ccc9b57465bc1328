"""PEFT's LoRA on the experts."""
