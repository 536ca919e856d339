"""Sampling on SGLang servers."""
