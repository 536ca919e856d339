import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.samplers.stop_strings import find_stop_string

PIECES = [b"a", b"b", b"ab", b" a", b"ba b", b"\xc3", b"\xa9"]  # the last two are halves of one character


def text_of(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=40),
    st.lists(st.text("ab \N{LATIN SMALL LETTER E WITH ACUTE}", min_size=1, max_size=4), max_size=2),
    st.integers(1, 8),
)
def test_a_search_in_bursts_finds_the_first_token_that_completes_a_string(tokens, strings, burst):
    ends = [end for end in range(1, len(tokens) + 1) if any(string in text_of(tokens[:end]) for string in strings)]
    bursts = range(0, len(tokens), burst)
    results = (find_stop_string(np.array(tokens[: seen + burst]), tuple(strings), text_of, seen) for seen in bursts)
    found = next(filter(None, results), None)
    assert (found and found.tokens) == (ends[0] if ends else None)
    assert not found or found.string in text_of(tokens[: found.tokens])
