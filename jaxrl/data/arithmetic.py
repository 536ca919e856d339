"""The built-in task: one operation on a number under 50 and a number under 10, as in `What is 27 - 4?`."""

import hashlib
import operator
from itertools import product

OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
TEST_SIZE = 200


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    """The rows of the `test` split, or else of the training split, which has no test question even swapped round."""
    # Ordering by hash is a uniform shuffle that no seed or library version changes.
    questions = sorted(product(range(50), OPERATIONS, range(10)), key=_hash)
    test = questions[:TEST_SIZE]
    swapped = [(b, sign, a) for a, sign, b in test if sign != "-"]
    held_out = {*test, *swapped}
    chosen = test if split == "test" else [question for question in questions if question not in held_out]
    return [{"question": f"What is {a} {sign} {b}?", "answer": str(OPERATIONS[sign](a, b))} for a, sign, b in chosen]


def _hash(question: tuple[int, str, int]) -> bytes:
    return hashlib.sha256(repr(question).encode()).digest()
