"""Packing, the train step, the loop, evaluation and checkpoints."""
