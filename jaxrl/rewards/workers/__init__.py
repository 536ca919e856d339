"""Runs a reward in processes that can be killed."""
