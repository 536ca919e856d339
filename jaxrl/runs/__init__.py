"""The life of a run, for language models and Atari alike: its folder, lock, checkpoints and resuming. See `run.py`."""
