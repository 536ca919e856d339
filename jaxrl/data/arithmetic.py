"""The built-in task: one operation on a number under 50 and a number under 10, as in `What is 27 - 4?`."""

import hashlib
import operator
from itertools import product

OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
TEST_SIZE = 200


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    # Ordering by hash is a uniform shuffle that no seed or library version changes.
    sums = sorted(product(range(50), OPERATIONS, range(10)), key=lambda s: hashlib.sha256(repr(s).encode()).digest())
    test = sums[:TEST_SIZE]
    held_out = {*test, *((b, sign, a) for a, sign, b in test if sign != "-")}
    chosen = test if split == "test" else [s for s in sums if s not in held_out]
    return [{"question": f"What is {a} {sign} {b}?", "answer": str(OPERATIONS[sign](a, b))} for a, sign, b in chosen]
