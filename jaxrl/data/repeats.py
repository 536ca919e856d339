"""Warns of prompts that occur twice: within a source, or in both training and evaluation."""

import logging
from array import array

import numpy as np

log = logging.getLogger("jaxrl")

MAX_EXAMPLES = 5  # in one warning


class PromptIndex:
    """Hashes of a source's rendered prompts and of its labels. They compare only within one process."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._row_numbers = array("q")
        self._prompt_hashes = array("q")
        self._loose_prompt_hashes = array("q")  # ignoring letter case and white space
        self._label_hashes = array("q")

    def add(self, row_number: int, prompt: str, label: str) -> None:
        self._row_numbers.append(row_number)
        self._prompt_hashes.append(hash(prompt))
        self._loose_prompt_hashes.append(hash("".join(prompt.casefold().split())))
        self._label_hashes.append(hash(label))

    def warn_of_repeats(self) -> None:
        """Warns of rows with the prompt of an earlier row, and of those among them whose label differs."""
        row_numbers = np.asarray(self._row_numbers)
        labels = np.asarray(self._label_hashes)
        _, first_position, prompt_id = np.unique(self._prompt_hashes, return_index=True, return_inverse=True)
        original = first_position[prompt_id]  # for each position, the first one with the same prompt

        def examples(positions: np.ndarray) -> str:
            pairs = [f"{row_numbers[original[each]]} and {row_numbers[each]}" for each in positions[:MAX_EXAMPLES]]
            return f"rows {list_examples(pairs, len(positions))}"

        repeats = np.flatnonzero(original != np.arange(len(original)))
        if len(repeats):
            log.warning(f"{self._source}: kept {len(repeats):,} duplicates of an earlier prompt ({examples(repeats)}).")
        conflicts = np.flatnonzero(labels != labels[original])
        if len(conflicts):
            count = len(np.unique(prompt_id[conflicts]))
            log.warning(f"{self._source}: conflicting labels for {count:,} of the prompts ({examples(conflicts)}).")

    def warn_if_trained_on(self, training: "PromptIndex", setting: str) -> None:
        """Warns of prompts in this evaluation set, which `setting` names, that the training set has too."""
        is_trained_on = np.isin(self._loose_prompt_hashes, training._loose_prompt_hashes)
        leaked = np.asarray(self._row_numbers)[is_trained_on]
        if not len(leaked):
            return
        noun = "row" if len(leaked) == 1 else "rows"
        examples = list_examples([str(number) for number in leaked[:MAX_EXAMPLES]], len(leaked))
        log.warning(
            f"{len(leaked):,} of the {len(self._row_numbers):,} evaluation prompts in {self._source} "
            f"({noun} {examples}) are also in the training set, {training._source}, so their accuracy is not held out. "
            f"Remove them from data.train, or change {setting}."
        )


def list_examples(examples: list[str], total: int) -> str:
    """Joins the examples with commas, and ends with `...` if there are more in all."""
    return ", ".join([*examples, "..."] if total > len(examples) else examples)
