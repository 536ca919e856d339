"""From the command to the first finished step, for `configs/dapo.py` with its model already downloaded.

A step is finished when the command prints its `Step 1/...`. The first release evaluates before that.
"""

import os
from collections.abc import Iterator

from benchmarks import models
from benchmarks.environments import CACHE, ROOT
from benchmarks.harness import FIRST_RELEASE, Bench, Result
from benchmarks.table import Line, ratio, spread

TARGET = 0.5


def row(bench: Bench) -> Iterator[Line]:
    settings = {"model.path": models.random_model(bench, models.TINY)["model"]} if bench.smoke else {}
    if not bench.smoke:
        models.smollm(bench)
    roots = {"now": ROOT} | ({FIRST_RELEASE: bench.first_release} if bench.peers else {})
    runs: dict[str, dict[str, list[Result]]] = {state: {side: [] for side in roots} for state in ("cold", "warm")}
    for number in range(1, bench.options.launches + 1):
        caches = {side: bench.folder() for side in roots}
        for state, of_state in runs.items():  # A cold launch fills its cache for the warm one.
            for side, root in roots.items():
                name = f"launch {number}: {state}, {side}"
                of_state[side].append(bench.train(name, settings, 1, variables=_as_users_have(caches[side]), root=root))

    def first_step(state: str) -> list[list[float]]:
        return [[run["first_step_seconds"] for run in own] for own in runs[state].values()]

    logged = [[run["steps"][0]["since_launch"] for run in own] for own in runs["warm"].values()]
    yield _line("Warm launch to first finished step", *first_step("warm"), target=TARGET)
    yield _line("The same, until the first evaluation and that step are both in metrics.jsonl", *logged)
    yield _line("Cold launch to first finished step", *first_step("cold"))


def _line(work: str, ours: list[float], released: list[float] | None = None, target: float | None = None) -> Line:
    line = Line(work, spread(ours, ".1f", " s"), target=f"{target}x {FIRST_RELEASE}'s time" if target else "")
    if not released:
        return line
    share, text = ratio(ours, released)
    against = f"{FIRST_RELEASE}: {spread(released, '.1f', ' s')}"
    return line._replace(against=against, ratio=text, met=share <= target if target else None)


def _as_users_have(cache: os.PathLike[str]) -> dict[str, str | None]:
    """jaxrl makes its own settings for the compile cache. The hub's cache stays where it is."""
    hub = os.environ.get("HF_HOME", str(CACHE / "huggingface"))
    return {"JAX_COMPILATION_CACHE_DIR": None, "XDG_CACHE_HOME": str(cache), "HF_HOME": hub}
