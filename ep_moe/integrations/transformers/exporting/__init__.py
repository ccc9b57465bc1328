"""Putting the ranks' experts together again, as files or as a stream of tensors."""
