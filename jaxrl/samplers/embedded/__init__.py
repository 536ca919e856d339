"""Sampling on the trainer's own devices."""
