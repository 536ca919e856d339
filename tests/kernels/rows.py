"""The masks of packed rows, made without the packer."""

import numpy as np


def packed_row(length, groups, *, share=True):
    """`visible_until` for groups of (prompt length, response lengths), as many responses as fit, and then padding."""
    if not share:
        groups = [(0, [prompt + response]) for prompt, responses in groups for response in responses]
    until = np.arange(length, dtype=np.int32)
    start = 0
    for prompt, responses in groups:
        ends = start + prompt + np.cumsum(responses)
        for end in ends[ends <= length][::-1]:
            until[start + prompt : end] = end - 1
        if ends[0] <= length:
            until[start : start + prompt] = ends[ends <= length][-1] - 1
        start = ends[-1]
    return until


def positions_of(until):
    """A token's position is the number of keys before it that it sees."""
    places = np.arange(len(until))
    return (places - np.searchsorted(np.sort(until), places)).astype(np.int32)
