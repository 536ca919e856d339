"""The life of a run: its folder, lock, checkpoints and resuming."""
