"""Notices a run that is wasting its time, and names the setting to change. See docs/faults.md."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from statistics import median

from jaxrl.config import Config
from jaxrl.errors import Stopped
from jaxrl.rollout.episodes import episode_kind
from jaxrl.telemetry.metrics import Line, number, number_or_none

log = logging.getLogger("jaxrl")

_REPEAT_EVERY = 50  # steps for which a warning holds before it is given again
_PATIENCE = 3  # steps in a row without an update before the run stops, or with a large gap before a warning
# A small batch looks bad now and then by chance, so steps in a row must add up to this much. A large one does at once.
_ENOUGH_GROUPS = 32
_ENOUGH_RESPONSES = 1000
_WINDOW = 10  # steps at each end of a trend
_LARGE_GAP = 0.1  # in mean log-probability; several times what bfloat16 explains


class NonFiniteWatch:
    """Warns of a step that skipped an update, and stops the run after several in a row."""

    def __init__(self) -> None:
        self._bad_steps = 0

    def check(self, line: Line) -> None:
        self._bad_steps = self._bad_steps + 1 if line.get("skipped_updates") else 0
        if self._bad_steps >= _PATIENCE:
            raise Stopped(
                f"Error: {_PATIENCE} steps in a row had gradients that were not finite, and those updates were "
                "skipped. Lower optimizer.learning_rate, or look for huge rewards."
            )
        if self._bad_steps:
            log.warning(
                "Step %d skipped %d update(s): the gradient was not finite.", line["step"], line["skipped_updates"]
            )


class _Trend:
    """A metric's values in the run's first steps and in its latest."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=_WINDOW)

    def add(self, line: Line) -> None:
        value = number_or_none(line, self._key)
        if value is None or line.get("skipped_updates"):
            return
        if len(self._first) < _WINDOW:
            self._first.append(value)
        else:
            self._latest.append(value)

    def medians(self) -> tuple[float, float]:
        """Returns the medians of the first steps and of the latest. Both are 0 until there are enough."""
        if len(self._latest) < _WINDOW:
            return 0.0, 0.0
        return median(self._first), median(self._latest)


class Alarms:
    """Checks each step of a language run.

    `history` is the lines logged so far, so that a trend is measured from the start of a run that has resumed.
    """

    def __init__(self, config: Config, history: Iterable[Line] = ()) -> None:
        self._config = config
        self._times_held: Counter[str] = Counter()  # by kind of warning
        self._evidence: Counter[str] = Counter()  # groups, responses or steps, in the bad steps in a row so far
        self._non_finite = NonFiniteWatch()
        self._entropy = _Trend("entropy")
        self._gap = _Trend("mismatch/mean_logprob_gap")
        for line in history:
            self._entropy.add(line)
            self._gap.add(line)

    def check_failures(self, of_rewards: Sequence[str], of_episodes: Sequence[str], scored_groups: int) -> None:
        """Warns of a step's errors, and stops the run if they left no group."""
        for what, errors in (("episode", of_episodes), ("reward", of_rewards)):
            if errors and not scored_groups:
                raise Stopped(f"Error: the {what} failed in every group, refills included. The first: {errors[0]}")
            if errors:
                self._warn(
                    what,
                    f"The {what} failed on {len(errors)} response(s); their groups are dropped. "
                    f"First error: {errors[0]}",
                )

    def check_groups(self, line: Line, rewards: Sequence[Sequence[float]]) -> None:
        """Warns of groups that give no learning signal, are cut off or are too few.

        `rewards` has each scored group's. The gradient would not tell, since a KL or a length penalty keeps it above 0.
        """
        algorithm = self._config.algorithm
        wanted = self._config.rollout.prompts_per_step
        kept = number(line, "groups/kept")
        # A critic learns from a reward that never varies within a group, as with one sample of each prompt.
        compared = [[reward for group in rewards for reward in group]] if self._config.critic.enabled else rewards
        varied = any(len(set(group)) > 1 for group in compared)
        no_signal = algorithm.advantage != "none" and not (varied and kept)
        responses = sum(map(len, rewards))
        if self._persists("signal", no_signal, len(rewards), _ENOUGH_GROUPS):
            cause = self._why_no_signal(line, varied=varied)
            self._warn("signal", f"The last {self._evidence['signal']} groups gave no learning signal: {cause}.")
        elif self._persists("truncated", _mostly_cut_off(line), responses, _ENOUGH_RESPONSES):
            self._warn("truncated", f"In step {line['step']}, {self._cut_off(line)} unless that is intended.")
        if self._persists("short", 0 < kept <= wanted / 2, wanted, _ENOUGH_GROUPS):
            self._warn(
                "short",
                f"Step {line['step']} trained on {kept} of {wanted} groups: "
                f"algorithm.max_refills={algorithm.max_refills} ran out.",
            )

    def check_metrics(self, line: Line) -> None:
        """Warns of collapsing entropy, of trainer and sampler being or drifting apart, and of skipped updates."""
        self._entropy.add(line)
        self._gap.add(line)
        first, last = self._entropy.medians()
        if last < min(first / 5, 0.1):
            self._warn(
                "entropy",
                f"Entropy has collapsed from {first:.2g} to {last:.2g} by step {line['step']}, so the policy hardly "
                "explores. Unless the task is solved, lower optimizer.learning_rate, or raise algorithm.clip_high or "
                "algorithm.entropy_coef.",
            )
        first, last = self._gap.medians()
        gap = number_or_none(line, "mismatch/mean_logprob_gap") or 0
        stays_large = self._persists("gap", gap > _LARGE_GAP, 1, _PATIENCE)
        if last > max(3 * first, 0.05):
            self._warn(
                "gap",
                f"The log-probability gap between trainer and sampler has grown from {first:.2g} to {last:.2g} by "
                f"step {line['step']}. To keep the run stable, {', or '.join(self._gap_remedies(line))}.",
            )
        elif stays_large:
            self._warn(
                "gap",
                f"The log-probability gap between trainer and sampler is {gap:.2g} in step {line['step']}, and has "
                f"been above {_LARGE_GAP} for {self._evidence['gap']} steps. Check that both compute the same model "
                f"at the same precision, or {', or '.join(self._gap_remedies(line))}.",
            )
        if (number_or_none(line, "mismatch/masked") or 0) > 0.5:
            self._warn(
                "masked",
                f"In step {line['step']}, the importance mask dropped {line['mismatch/masked']:.0%} of the tokens. "
                "Widen importance.low and importance.high, or lower rollout.max_staleness.",
            )
        self._non_finite.check(line)

    def _why_no_signal(self, line: Line, *, varied: bool) -> str:
        if varied:
            return (
                "rewards differed, but dynamic sampling drops a group that is all correct or all wrong. "
                "Return `correct` from the reward, or set algorithm.dynamic_sampling=false"
            )
        if line["reward/accuracy"] == 1:
            return "every response was correct. Give data.train harder problems, or check reward.name"
        if _mostly_cut_off(line):
            return f"no group's rewards differed, and {self._cut_off(line)}"
        return (
            "no group's rewards differed. Check reward.name against the saved trajectories, "
            "or raise rollout.samples_per_prompt"
        )

    def _cut_off(self, line: Line) -> str:
        limit = "a task's max_new_tokens" if self._config.tasks else episode_kind(self._config).length_setting()
        return f"{line['response/truncated']:.0%} of responses were cut off at {limit}. Raise it"

    def _gap_remedies(self, line: Line) -> list[str]:
        config = self._config
        remedies = {
            "lower rollout.max_staleness": config.rollout.max_staleness,
            "set algorithm.routing_replay=true": "moe/max_load" in line and not config.algorithm.routing_replay,
            "set importance.action=mask": config.importance.action != "mask",
            "lower optimizer.learning_rate": True,
        }
        return [remedy for remedy, helps in remedies.items() if helps]

    def _persists(self, kind: str, now: bool, amount: int, enough: int) -> bool:
        """Adds `amount` to the evidence while a condition holds, and returns whether there is `enough`."""
        self._evidence[kind] = self._evidence[kind] + amount if now else 0
        return self._evidence[kind] >= enough

    def _warn(self, kind: str, message: str) -> None:
        if self._times_held[kind] % _REPEAT_EVERY == 0:
            log.warning(message)
        self._times_held[kind] += 1


def _mostly_cut_off(line: Line) -> bool:
    return number(line, "response/truncated") > 0.5
