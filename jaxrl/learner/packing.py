"""Packs trajectories into rows of fixed length, each prompt once before the responses that share it.

A response starts with its prompt's last token, so that every target lies in the response's own span.
"""

import math
from collections import abc
from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxrl.kernels.attention import ALIGNMENT
from jaxrl.learner.best_fit import Item, PromptGroup, Row, RowShapes, best_packing, packed_length
from jaxrl.models.parts.moe import route_type
from jaxrl.models.transformer import Rows
from jaxrl.parallel.sharding import ArrayT, round_up
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence

_KERNEL_TILE = 512  # On an accelerator, a row that is no multiple of this gets smaller and slower tiles.


class MicroBatch(NamedTuple, Generic[ArrayT]):
    """The packed rows of one forward pass, end to end. Inside a `Batch`, they are stacked on a first axis."""

    rows: Rows  # the model's input
    targets: Int[ArrayT, "*stack tokens"]
    loss_mask: Bool[ArrayT, "*stack tokens"]
    real: Bool[ArrayT, "*stack tokens"]  # not padding
    trajectory: Int[ArrayT, "*stack tokens"]  # its number in the batch
    sequence: Int[ArrayT, "*stack tokens"]  # its number in the batch
    offset: Int[ArrayT, "*stack tokens"]  # among its trajectory's loss tokens
    sampler_logprobs: Float[ArrayT, "*stack tokens"]
    temperatures: Float[ArrayT, "*stack tokens"]  # that each target was sampled at; 0 stands for the run's
    turn_rewards: Float[ArrayT, "*stack tokens"] | None = None  # paid at each token; only with a critic
    # The learner fills in the rest, where the algorithm needs them.
    old_logprobs: Float[ArrayT, "*stack tokens"] | None = None
    reference_logprobs: Float[ArrayT, "*stack tokens"] | None = None
    teacher_logprobs: Float[ArrayT, "*stack tokens"] | None = None
    old_values: Float[ArrayT, "*stack tokens"] | None = None
    advantages: Float[ArrayT, "*stack tokens"] | None = None  # in place of the batch's
    returns: Float[ArrayT, "*stack tokens"] | None = None


class Batch(NamedTuple, Generic[ArrayT]):
    """A mini-batch: the input of one optimiser update."""

    micro: MicroBatch[ArrayT]
    count: Int[ArrayT, ""] | np.integer  # type: ignore[assignment]  # micro-batches in use; hides `tuple.count`
    advantages: Float[ArrayT, " trajectories"]
    lengths: Int[ArrayT, " trajectories"]  # in loss tokens, whether they are packed or skip the model
    rewards: Float[ArrayT, " trajectories"]
    # The loss tokens that the importance mask drops, where that has to be known before the train step.
    rejected: Int[ArrayT, " trajectories"] | None = None
    learning_rate: Float[ArrayT, ""] | np.floating = np.float32(0)
    critic_rate: Float[ArrayT, ""] | np.floating = np.float32(0)
    kl_coef: Float[ArrayT, ""] | np.floating = np.float32(0)
    train_policy: Bool[ArrayT, ""] | np.bool_ = np.True_  # false during the critic's warm-up
    # The weights have not moved yet in this step, so the old log-probabilities are the current ones.
    on_policy: Bool[ArrayT, ""] | np.bool_ = np.True_
    # How many fewer tokens the last micro-batch in use has: if any, each device has only its first `short_tokens`.
    # None in a run with no short micro-batches.
    cut_tokens: Int[ArrayT, ""] | np.integer | None = None


@dataclass(frozen=True)
class PackingSpec:
    """The fixed sizes and rules that all batches of a run are packed to."""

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
    turn_rewards: bool = False  # whether they are packed
    context: int = 1  # devices that split a row
    # Which token of a short row lies at each of its places. None if the last micro-batch is never short.
    short_order: np.ndarray | None = None

    @property
    def shapes(self) -> RowShapes:
        return RowShapes(self.row_length, self.rows, 0 if self.short_order is None else len(self.short_order))

    @property
    def capacity(self) -> int:
        """Micro-batches enough for any batch: a row is added only when no row has room for a whole sequence."""
        sequences_per_row = self.row_length // (self.longest_sequence - 1)
        return math.ceil(self.trajectories * self.sequences / (sequences_per_row * self.rows))


def token_alignment(context: int) -> int:
    """What a device's tokens must be a multiple of. A context shard holds two chunks of its row."""
    return ALIGNMENT if context == 1 else 2 * ALIGNMENT


def short_tokens(tokens_per_device: int, context: int) -> int:
    """A device's tokens in a short micro-batch."""
    alignment = _KERNEL_TILE if tokens_per_device >= 8 * _KERNEL_TILE else token_alignment(context)
    return round_up(tokens_per_device // 3, alignment)


def computed_tokens(batch: Batch[np.ndarray]) -> int:
    """The tokens of the micro-batches in use, padding included."""
    return batch.micro.real[: batch.count].size - int(batch.cut_tokens or 0)


def pack(
    trajectories: abc.Sequence[Trajectory],
    advantages: Real[np.ndarray, " trajectories"] | abc.Sequence[float],
    spec: PackingSpec,
    trained: abc.Sequence[bool] | None = None,
) -> Batch[np.ndarray]:
    """Packs `trajectories` with as little padding as it can find. The batch's rewards are left at 0.

    A trajectory that `trained` marks false is left out of the loss and of its divisor. With `skip_zero_advantage`, one
    whose advantage is 0 is left out of the rows, but still counts in the divisor.
    """
    padded_advantages = np.zeros(spec.trajectories, np.float32)
    padded_advantages[: len(trajectories)] = advantages
    groups, lengths = _group_by_prompt(trajectories, padded_advantages, spec, trained)
    packing = best_packing(groups, spec.shapes)
    full_rows = round_up(len(packing.full), spec.rows)
    count = (full_rows + len(packing.short)) // spec.rows
    # Even an empty batch gets a micro-batch of valid padding, to give the arrays their shapes.
    writer = _RowWriter(max(count, 1) * spec.rows, spec)
    for number, row in (*enumerate(packing.full), *enumerate(packing.short, full_rows)):
        writer.write_row(number, row)
    cut_tokens = len(packing.short) * (spec.row_length - spec.shapes.short_length)
    return Batch(
        micro=writer.micro_batches(ends_short=bool(packing.short)),
        count=np.int32(count),
        advantages=padded_advantages,
        lengths=lengths,
        rewards=np.zeros_like(padded_advantages),
        cut_tokens=None if spec.short_order is None else np.int32(cut_tokens),
    )


def prompt_groups(
    trajectories: abc.Sequence[Trajectory],
    advantages: Float[np.ndarray, " trajectories"],
    spec: PackingSpec,
    trained: abc.Sequence[bool],
) -> list[PromptGroup]:
    """What `pack` has to place."""
    return _group_by_prompt(trajectories, advantages, spec, trained)[0]


def _group_by_prompt(
    trajectories: abc.Sequence[Trajectory],
    advantages: np.ndarray,
    spec: PackingSpec,
    trained: abc.Sequence[bool] | None,
) -> tuple[list[PromptGroup], Int[np.ndarray, " trajectories"]]:
    """The sequences that must go through the model, and each trajectory's number of loss tokens."""
    groups: dict[abc.Hashable, PromptGroup] = {}
    routes_by_prompt: dict[bytes, list[bytes]] = {}
    lengths = np.zeros(spec.trajectories, np.int32)
    for i, trajectory in enumerate(trajectories):
        if trained is not None and not trained[i]:
            continue
        for j, sequence in enumerate(trajectory.sequences):
            loss_tokens = np.count_nonzero(sequence.loss_mask)
            if loss_tokens and (advantages[i] or not spec.skip_zero_advantage):
                item = Item(sequence, trajectory=i, number=i * spec.sequences + j, offset=lengths[i])
                length = packed_length([item])
                if length > spec.row_length:
                    raise ValueError(f"A sequence of {length} tokens is longer than a row of {spec.row_length}.")
                prompt = _prompt_key(sequence, spec, routes_by_prompt)
                groups.setdefault(prompt if spec.share_prompts else len(groups), []).append(item)
            lengths[i] += loss_tokens
    return list(groups.values()), lengths


def _prompt_key(sequence: Sequence, spec: PackingSpec, routes_by_prompt: dict[bytes, list[bytes]]) -> tuple[bytes, int]:
    """Equal for sequences that can share a prompt: it has the same tokens, and the same routes if they are replayed."""
    routes = b""
    if spec.replay:
        if sequence.routes is None or len(sequence.routes) != len(sequence.prompt) + len(sequence.response) - 1:
            raise ValueError("Routing replay needs the routes of every prompt and response token but the last.")
        routes = sequence.routes[: len(sequence.prompt) - 1].tobytes()
    prompt = sequence.prompt.tobytes()
    seen = routes_by_prompt.setdefault(prompt, [])  # Comparing routes is far quicker than hashing them.
    if routes not in seen:
        seen.append(routes)
    return prompt, seen.index(routes)


def _order_with_short_row_first(spec: PackingSpec) -> Int[np.ndarray, " row_length"]:
    """Gives each context shard its part of a short row, and then padding."""
    assert spec.short_order is not None
    padding = np.arange(len(spec.short_order), spec.row_length)
    return np.hstack([spec.short_order.reshape(spec.context, -1), padding.reshape(spec.context, -1)]).reshape(-1)


class _RowWriter:
    """Writes sequences into arrays of [rows, row_length], which start as padding."""

    def __init__(self, row_count: int, spec: PackingSpec) -> None:
        self._spec = spec
        self._row_count = row_count
        self._filled = [0] * row_count  # tokens in each row
        shape = (row_count, spec.row_length)
        padding = Rows.padding((1, spec.row_length), spec.vocab)
        rows = jax.tree.map(lambda array: np.repeat(array, row_count, axis=0), padding)
        if spec.replay:
            # Padding goes to the experts in rotation, so as not to crowd one.
            layers, top_k, experts = spec.replay
            rotation = (np.arange(spec.row_length * top_k) % experts).astype(route_type(experts))
            self._padding_routes = np.tile(rotation.reshape(-1, 1, top_k), (1, layers, 1))
            rows = rows._replace(routes=np.empty((*shape, layers, top_k), rotation.dtype))
        self._arrays = MicroBatch(
            rows=rows,
            targets=np.zeros(shape, np.int32),
            loss_mask=np.zeros(shape, bool),
            real=np.zeros(shape, bool),
            trajectory=np.zeros(shape, np.int32),
            sequence=np.zeros(shape, np.int32),
            offset=np.zeros(shape, np.int32),
            sampler_logprobs=np.zeros(shape, np.float32),
            temperatures=np.zeros(shape, np.float32),
            turn_rewards=np.zeros(shape, np.float32) if spec.turn_rewards else None,
        )

    def write_row(self, row: int, groups: Row) -> None:
        start = 0
        for group in groups:
            # The whole group sees its prompt. A response is seen only by itself.
            prefix = slice(0, group[0].prefix_length)
            self._write_inputs(row, start, group[0].sequence, prefix, visible_until=start + packed_length(group) - 1)
            start += prefix.stop
            for item in group:
                end = start + item.response_length
                response = slice(prefix.stop, prefix.stop + item.response_length)
                self._write_inputs(row, start, item.sequence, response, visible_until=end - 1)
                self._write_targets((row, slice(start, end)), item)
                start = end
        self._filled[row] = start

    def micro_batches(self, *, ends_short: bool) -> MicroBatch[np.ndarray]:
        """Puts each row in `spec.order`, and joins every `spec.rows` of them end to end."""
        spec = self._spec
        if (routes := self._arrays.rows.routes) is not None:  # They are large, so each place is written only once.
            for row, filled in enumerate(self._filled):
                routes[row, filled:] = self._padding_routes[filled:]

        def stack(array: np.ndarray) -> np.ndarray:
            ordered = array
            if spec.order is not None:
                ordered = array[:, spec.order]
                if ends_short:
                    ordered[-spec.rows :] = array[-spec.rows :, _order_with_short_row_first(spec)]
            return ordered.reshape(self._row_count // spec.rows, spec.rows * spec.row_length, *array.shape[2:])

        return jax.tree.map(stack, self._arrays)

    def _write_inputs(self, row: int, start: int, sequence: Sequence, part: slice, *, visible_until: int) -> None:
        """Writes the `part` of the prompt and response, from `start` on."""
        inputs = self._arrays.rows
        span = (row, slice(start, start + part.stop - part.start))
        inputs.tokens[span] = np.concatenate([sequence.prompt, sequence.response])[part]
        inputs.positions[span] = np.arange(part.start, part.stop, dtype=np.int32)
        inputs.visible_until[span] = visible_until
        self._arrays.real[span] = True
        if inputs.routes is not None and sequence.routes is not None:
            inputs.routes[span] = sequence.routes[part]

    def _write_targets(self, span: tuple[int, slice], item: Item) -> None:
        arrays = self._arrays
        sequence = item.sequence
        arrays.targets[span] = sequence.response
        arrays.loss_mask[span] = sequence.loss_mask
        arrays.trajectory[span] = item.trajectory
        arrays.sequence[span] = item.number
        loss_tokens = np.count_nonzero(sequence.loss_mask)
        arrays.offset[span][sequence.loss_mask] = item.offset + np.arange(loss_tokens, dtype=np.int32)
        arrays.sampler_logprobs[span] = sequence.logprobs
        if sequence.temperatures is not None:
            arrays.temperatures[span] = sequence.temperatures
        if arrays.turn_rewards is not None and sequence.rewards is not None:
            arrays.turn_rewards[span] = sequence.rewards
