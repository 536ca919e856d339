"""Reinforcement learning for language models in JAX."""
