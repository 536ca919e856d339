"""The tool of the `episodes` row. Its n-th result is the same in every process, whichever episode gets it."""

import itertools
import random

FIRST_WORD = 128  # in the vocabulary
VOCABULARY = 4096
LONGEST_THOUGHT = 63
# Words fall into classes by their number: one for each count of words left to think, and three for a query's words.
CLASSES = LONGEST_THOUGHT + 4
_SIGMA = 0.6
_calls = itertools.count()


def search(query: str) -> str:
    """Searches the library, and returns the best passage.

    Args:
        query: The words to look for.
    """
    return result(next(_calls))


def result(number: int) -> str:
    return _text(f"result {number}", median_words=24)


def question(number: int) -> str:
    return _text(f"question {number}", median_words=48)


def words_of_class(number: int) -> range:
    return range(FIRST_WORD + number, VOCABULARY, CLASSES)


def thought_after(text: str) -> int:
    """How many words the model thinks after a message: the class of its last word."""
    return (int(text.rpartition("w")[2]) - FIRST_WORD) % CLASSES


def _text(seed: str, median_words: int) -> str:
    """Its length is log-normal, and so is that of the thought after it."""
    rng = random.Random(seed)

    def length(median: int, most: int) -> int:
        return min(round(median * rng.lognormvariate(0, _SIGMA)), most)

    words = [rng.randrange(FIRST_WORD, VOCABULARY) for _ in range(length(median_words, 4 * median_words))]
    words.append(rng.choice(words_of_class(length(16, LONGEST_THOUGHT))))
    return " ".join(f"w{word}" for word in words)
