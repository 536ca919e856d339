"""Packs trajectories into rows of fixed length, each prompt once before the responses that share it.

A response starts with its prompt's last token, so that every target lies in the response's own span.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrl.models.moe import route_type
from jaxrl.models.transformer import Rows
from jaxrl.parallel.sharding import round_up
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence


class MicroBatch(NamedTuple):
    """One entry for each token."""

    rows: Rows
    targets: Any
    loss_mask: Any
    real: Any  # not padding
    trajectory: Any
    sequence: Any
    offset: Any  # among its trajectory's loss tokens
    sampler_logprobs: Any
    temperatures: Any = None  # that each target was sampled at; 0 stands for the run's
    old_logprobs: Any = None
    reference_logprobs: Any = None
    teacher_logprobs: Any = None
    old_values: Any = None
    advantages: Any = None  # in place of the batch's
    returns: Any = None


class Batch(NamedTuple):
    """The input of one optimiser update."""

    micro: MicroBatch  # stacked on a first axis
    count: Any  # micro-batches in use
    advantages: Any  # of each trajectory
    lengths: Any  # loss tokens of each trajectory, packed or skipped
    rewards: Any
    rejected: Any = None  # of each trajectory's loss tokens, where the importance mask has to be known beforehand
    learning_rate: Any = np.float32(0)
    critic_rate: Any = np.float32(0)
    kl_coef: Any = np.float32(0)
    train_policy: Any = np.True_
    on_policy: Any = np.True_  # the weights have not moved, so the old log-probabilities are the current ones


@dataclass(frozen=True)
class PackingSpec:
    row_length: int
    rows: int  # in a micro-batch
    order: np.ndarray | None  # which token of a row lies at each place; None if each lies at its own
    trajectories: int  # most in a batch
    longest_sequence: int  # prompt and response
    vocab: int
    share_prompts: bool = True
    skip_zero_advantage: bool = True
    replay: tuple[int, int, int] | None = None  # layers, top_k and experts, when routes are replayed
    sequences: int = 1  # most in a trajectory
    regroup: bool = False  # groups may trade mini-batches, to fill their last micro-batches

    @property
    def capacity(self) -> int:
        """Micro-batches enough for any batch: a row is added only when no row has room for a whole sequence."""
        per_row = self.row_length // (self.longest_sequence - 1)
        return -(-self.trajectories * self.sequences // (per_row * self.rows))


class _Member(NamedTuple):
    sequence: Sequence
    trajectory: int
    number: int  # among the batch's sequences
    offset: int  # loss tokens in its trajectory's earlier sequences


# Sequences with the same prompt.
_Family = list[_Member]
_Row = list[_Family]


def pack(trajectories: Many[Trajectory], advantages: Any, spec: PackingSpec, trained: Any = None) -> Batch:
    """A trajectory that `trained` marks false leaves the loss and its divisor; one with no advantage, only the rows."""
    padded_advantages = np.zeros(spec.trajectories, np.float32)
    padded_advantages[: len(trajectories)] = advantages
    families, lengths = _families(trajectories, padded_advantages, spec, trained)
    rows = min(_packings(families, spec), key=lambda rows: round_up(len(rows), spec.rows))
    count = -(-len(rows) // spec.rows)
    # Even an empty batch gets a micro-batch of valid padding: a step with room for only one always runs it.
    micro = _lay_out(rows + [[]] * (max(count, 1) * spec.rows - len(rows)), spec)
    return Batch(micro, np.int32(count), padded_advantages, lengths, np.zeros_like(padded_advantages))


def footprint(trajectories: Many[Trajectory], advantages: Any, spec: PackingSpec, trained: Any) -> tuple[int, int]:
    """The tokens that `pack` has to place, and the fewest rows that it finds for them."""
    families, _ = _families(trajectories, advantages, spec, trained)
    return sum(map(_size, families)), min(map(len, _packings(families, spec)))


def _families(
    trajectories: Many[Trajectory], advantages: Any, spec: PackingSpec, trained: Any
) -> tuple[list[_Family], np.ndarray]:
    """The sequences that need the model, and each trajectory's number of loss tokens."""
    families: dict[Any, _Family] = {}
    lengths = np.zeros(spec.trajectories, np.int32)
    for i, trajectory in enumerate(trajectories):
        if trained is not None and not trained[i]:
            continue
        for j, sequence in enumerate(trajectory.sequences):
            loss_tokens = np.count_nonzero(sequence.loss_mask)
            if loss_tokens and (advantages[i] or not spec.skip_zero_advantage):
                member = _Member(sequence, i, i * spec.sequences + j, lengths[i])
                if _size([member]) > spec.row_length:
                    raise ValueError(
                        f"A sequence of {_size([member])} tokens is longer than a row of {spec.row_length}."
                    )
                families.setdefault(_prompt_identity(sequence, spec) or len(families), []).append(member)
            lengths[i] += loss_tokens
    return list(families.values()), lengths


def _prompt_identity(sequence: Sequence, spec: PackingSpec) -> tuple[bytes, bytes] | None:
    routes = b""
    if spec.replay:
        if sequence.routes is None or len(sequence.routes) != len(sequence.prompt) + len(sequence.response) - 1:
            raise ValueError("Routing replay needs the routes of every prompt and response token but the last.")
        routes = sequence.routes[: len(sequence.prompt) - 1].tobytes()
    return (sequence.prompt.tobytes(), routes) if spec.share_prompts else None


def _size(family: _Family) -> int:
    return len(family[0].sequence.prompt) - 1 + sum(len(member.sequence.response) for member in family)


def _packings(families: list[_Family], spec: PackingSpec) -> Iterator[list[_Row]]:
    """The first repeats few prompts. The second leaves smaller gaps, which counts where responses are long."""
    yield _by_family(families, spec)
    if any(len(family) > 1 for family in families):
        yield _by_sequence(families, spec)


def _by_family(families: list[_Family], spec: PackingSpec) -> list[_Row]:
    """Best fit, largest first. A family that fits nowhere whole is split, and repeats its prompt."""
    least = round_up(-(-sum(map(_size, families)) // spec.row_length), spec.rows)
    rows: list[_Row] = [[] for _ in range(least)]
    free = [(spec.row_length, row) for row in range(least)]  # each row's room, least first
    for family in sorted(families, key=_size, reverse=True):
        left = sorted(family, key=lambda member: -len(member.sequence.response))
        while left:
            if free[-1][0] < _size(left[:1]):
                free += [(spec.row_length, len(rows) + i) for i in range(spec.rows)]
                rows += [[] for _ in range(spec.rows)]
            room, row = free.pop(bisect_left(free, (min(_size(left), free[-1][0]), 0)))
            room -= len(left[0].sequence.prompt) - 1
            placed: _Family = []
            later: _Family = []
            for member in left:
                length = len(member.sequence.response)
                (placed if length <= room else later).append(member)
                room -= length if length <= room else 0
            rows[row].append(placed)
            insort(free, (room, row))
            left = later
    return list(filter(None, rows))


def _by_sequence(families: list[_Family], spec: PackingSpec) -> list[_Row]:
    """Best fit, longest first, whatever the family. A sequence prefers the rows that already hold its prompt."""
    rows: list[_Row] = []
    room: list[int] = []
    free: list[tuple[int, int]] = []
    parts: list[dict[int, _Family]] = [{} for _ in families]  # of each family, by row
    members = [(member, own) for family, own in zip(families, parts, strict=True) for member in family]
    for member, own in sorted(members, key=lambda pair: -_size([pair[0]])):
        length = len(member.sequence.response)
        homes = [(room[row], row) for row in own if room[row] >= length]
        length = length if homes else _size([member])
        place = bisect_left(free, min(homes, default=(length, 0)))
        if place == len(free):
            free.append((spec.row_length, len(rows)))
            room.append(spec.row_length)
            rows.append([])
        _, row = free.pop(place)
        if not homes:
            own[row] = []
            rows[row].append(own[row])
        own[row].append(member)
        room[row] -= length
        insort(free, (room[row], row))
    return rows


def _lay_out(rows: list[_Row], spec: PackingSpec) -> MicroBatch:
    shape = (len(rows), spec.row_length)
    padding = Rows.padding((1, spec.row_length), spec.vocab)
    tokens, positions, visible_until = (np.repeat(x, len(rows), axis=0) for x in padding[:3])
    (targets, trajectory, numbers, offsets), logprobs = np.zeros((4, *shape), np.int32), np.zeros(shape, np.float32)
    loss_mask, real = np.zeros(shape, bool), np.zeros(shape, bool)
    temperatures = np.zeros(shape, np.float32)
    places, routes = np.arange(spec.row_length, dtype=np.int32), None
    if spec.replay:
        layers, top_k, experts = spec.replay
        in_rotation = (np.arange(spec.row_length * top_k) % experts).astype(route_type(experts)).reshape(-1, 1, top_k)
        routes = np.tile(in_rotation, (len(rows), 1, layers, 1))

    def write(row: int, start: int, sequence: Sequence, first: int, last: int, reach: int) -> slice:
        span = slice(start, start + last - first)
        tokens[row, span] = np.concatenate([sequence.prompt, sequence.response])[first:last]
        positions[row, span], visible_until[row, span], real[row, span] = places[first:last], reach - 1, True
        if routes is not None and sequence.routes is not None:
            routes[row, span] = sequence.routes[first:last]
        return span

    for row, families in enumerate(rows):
        end = 0
        for family in families:
            shared = len(family[0].sequence.prompt) - 1
            end = write(row, end, family[0].sequence, 0, shared, end + _size(family)).stop
            for sequence, i, number, offset in family:
                length = len(sequence.response)
                span = write(row, end, sequence, shared, shared + length, end + length)
                targets[row, span], loss_mask[row, span] = sequence.response, sequence.loss_mask
                trajectory[row, span], logprobs[row, span], end = i, sequence.logprobs, span.stop
                numbers[row, span] = number
                if sequence.temperatures is not None:
                    temperatures[row, span] = sequence.temperatures
                offsets[row, span][sequence.loss_mask] = offset + places[: np.count_nonzero(sequence.loss_mask)]

    def stack(x: Any) -> Any:
        if x is None:
            return None
        x = x if spec.order is None else x[:, spec.order]
        return x.reshape(len(rows) // spec.rows, spec.rows * spec.row_length, *x.shape[2:])

    inputs = Rows(*map(stack, (tokens, positions, visible_until, routes)))
    per_token = (targets, loss_mask, real, trajectory, numbers, offsets, logprobs, temperatures)
    return MicroBatch(inputs, *map(stack, per_token))
