"""Attention over a paged cache, for the embedded sampler."""
