"""Puts the parts together into a language model's run."""
