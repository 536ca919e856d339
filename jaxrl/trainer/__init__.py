"""Puts the parts together into a language model's run.

`training_run.py` has the calls that a loop makes, `trainer.py` what they do on host 0, and `worker.py` what that
has every host's devices do. The trainer's batches come from one of `sources/`, and `startup.py` builds them all.
"""
