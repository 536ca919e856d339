"""Turns files, data sets and rows in memory into tokenised problems."""
