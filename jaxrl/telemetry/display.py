"""What the terminal shows: a progress bar, or a line for each step where the output is a file, and evaluations."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from jaxrl.telemetry.metrics import Line, number

log = logging.getLogger("jaxrl")

_BAR_FORMAT = "{n_fmt}/{total_fmt} |{bar}| {remaining}{postfix}"  # short enough for 80 columns


class Display:
    """Shows a run's progress towards `steps`. `status` sums up a line of metrics in a few words."""

    def __init__(self, steps: int, status: Callable[[Line], str]) -> None:
        self._steps = steps
        self._status = status
        self._bar: tqdm | None = None
        self._shown_step: float | None = None
        self._cleanup = ExitStack()

    def show(self, line: Line) -> None:
        """A step that comes again shows only its evaluations."""
        if "loss" in line and line["step"] != self._shown_step:  # the line of step 0 has only an evaluation
            self._advance(line)
        for key in line:
            if key.startswith("eval/") and key.endswith("/accuracy"):
                _show_evaluation(line, key.removesuffix("accuracy"))
            elif key.startswith("eval/") and key.endswith("/loss") and line[key] is not None:
                name = key.removeprefix("eval").removesuffix("/loss").replace("/", " on ")
                log.info("Evaluation%s at step %d: loss %.4f", name, line["step"], line[key])

    def close(self) -> None:
        self._cleanup.close()

    def _advance(self, line: Line) -> None:
        step = number(line, "step")
        self._shown_step = step
        status = self._status(line)
        if self._bar is None:
            bar = tqdm(total=self._steps, initial=step, bar_format=_BAR_FORMAT, disable=None, dynamic_ncols=True)
            self._bar = self._cleanup.enter_context(bar)
            if not bar.disable:
                self._cleanup.enter_context(logging_redirect_tqdm([log]))
        if self._bar.disable:
            log.info("Step %d/%d: %s", step, self._steps, status)
        else:
            self._bar.set_postfix_str(status)
            self._bar.update(step - self._bar.n)


def _show_evaluation(line: Line, prefix: str) -> None:
    """Prints the results of the set whose keys start with `prefix`, which is `eval/` or `eval/NAME/`."""
    name = prefix.removeprefix("eval/").removesuffix("/")
    passes = "".join(
        f", {key.removeprefix(prefix)} {value:.1%}"
        for key, value in line.items()
        if key.startswith(f"{prefix}pass@") and key != f"{prefix}pass@1"
    )
    percent = 100 * number(line, f"{prefix}accuracy")
    log.info("Evaluation%s at step %d: accuracy %.1f%%%s", f" on {name}" if name else "", line["step"], percent, passes)
