"""Samplers, episodes and their scheduling."""
