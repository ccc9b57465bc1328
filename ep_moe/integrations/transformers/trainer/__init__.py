"""transformers' Trainer and TRL's trainers, for experts that are spread over ranks."""
