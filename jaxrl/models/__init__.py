"""Flax models, and Hugging Face checkpoints in and out."""
