"""Attention, grouped matmul and the log-probability head."""
