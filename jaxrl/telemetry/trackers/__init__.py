"""Experiment trackers, which get a copy of what a run logs: wandb and TensorBoard. See docs/logging.md."""
