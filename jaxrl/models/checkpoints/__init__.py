"""Hugging Face checkpoints: where their files are, what their tensors are called, and how to read them."""
