"""A step of every algorithm, written out one unpacked sequence at a time. It uses none of the trainer's maths."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.models.transformer import Rows
from tests import tiny

LENGTH = 128


@functools.cache
def passes(family):
    model = tiny.model(family)

    def hidden(params, ids):
        return model.hidden(params, Rows(ids[:-1], jnp.arange(LENGTH), jnp.full(LENGTH, LENGTH - 1)))[0]

    return jax.jit(hidden), jax.jit(lambda params, ids, d: jax.vjp(lambda p: hidden(p, ids), params)[1](d)[0])


def ids_of(sequence):
    ids = np.concatenate([sequence.prompt, sequence.response])
    return np.pad(ids, (0, LENGTH + 1 - len(ids)))


def spread(sequence, values):
    """From one entry for each response token to one for each position that predicts a token."""
    return np.pad(values, (len(sequence.prompt) - 1, LENGTH + 1 - len(sequence.prompt) - len(values)))


def temperatures_of(sequence, default):
    """A column with the temperature of each position."""
    own = np.zeros(LENGTH) if sequence.temperatures is None else spread(sequence, sequence.temperatures)
    return np.where(own > 0, own, default).astype(np.float32)[:, None]


def distribution(params, ids, temperature, family="qwen3"):
    logits = np.asarray(passes(family)[0](params, ids)) @ params["lm_head.weight"].T / temperature
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def picked(distribution, ids):
    return distribution[np.arange(LENGTH), ids[1:]]


def body_of(critic):
    """The policy's passes want an output table, which they do not read."""
    body = {name: value for name, value in critic.items() if not name.startswith("value_head")}
    return body | {"lm_head.weight": body["embed_tokens.weight"]}


def values_of(critic, ids):
    hidden = np.asarray(passes("qwen3")[0](body_of(critic), ids))
    return hidden @ critic["value_head.weight"] + critic["value_head.bias"]


def sampled_kl(config, logprobs, reference, xp=np):
    d, clamp = reference - logprobs, config.kl.clamp or np.inf
    return xp.clip({"k1": -d, "k2": d * d / 2, "k3": xp.exp(d) - d - 1}[config.kl.estimator], -clamp, clamp)


class Trainer:
    """`weights` holds those of the policy, critic, reference and teacher. The teacher is a Llama."""

    def __init__(self, config, budget, weights, objective=None):
        self.config, self.budget, self.weights, self.objective = config, budget, dict(weights), objective
        self.moments = {role: [dict.fromkeys(weights[role], 0.0)] * 2 + [0] for role in ("policy", "critic")}
        self._sequence_gradient = jax.jit(jax.value_and_grad(self._sequence_loss, (0, 1)))

    def step(self, groups, train_policy=True):
        """Returns the losses of each update."""
        algorithm, updates = self.config.algorithm, []
        traces = [[self._read(attempt) for attempt in group.attempts] for group in groups]
        self._set_advantages(traces)
        size = -(-len(groups) // algorithm.mini_batches)
        for start in list(range(0, len(groups), size)) * algorithm.epochs:
            batch = [trace for group in traces[start : start + size] for trace in group if trace.trained]
            updates.append({"loss": self._update_policy(batch)} if train_policy else {})
            if self.config.critic.enabled:
                updates[-1]["critic/loss"] = self._update_critic(batch)
        return updates

    def _read(self, attempt):
        config, weights, parts = self.config, self.weights, []
        for sequence in attempt.trajectory.sequences:
            s = SimpleNamespace(ids=ids_of(sequence), mask=spread(sequence, sequence.loss_mask))
            s.temperature = temperatures_of(sequence, config.rollout.temperature)
            s.old = picked(distribution(weights["policy"], s.ids, s.temperature), s.ids)
            s.reference = distribution(weights["reference"], s.ids, s.temperature)
            s.teacher = distribution(weights["teacher"], s.ids, s.temperature, "llama")
            s.values = values_of(weights["critic"], s.ids)
            s.penalty = np.zeros(LENGTH)
            if config.kl.placement == "reward":
                s.penalty = config.kl.coef * sampled_kl(config, s.old, picked(s.reference, s.ids)) * s.mask

            gaps, bounds = (s.old - spread(sequence, sequence.logprobs)) * s.mask, config.importance
            pooled = {"none": 0, "auto": 0, "token": gaps, "sequence": gaps[s.mask].mean(), "product": gaps.sum()}
            ratio = np.exp(pooled[bounds.level] + 0 * gaps)
            s.importance = ratio.clip(bounds.low, bounds.high)
            s.kept = s.mask & ((s.importance == ratio) | (bounds.action == "clip"))
            parts.append(s)
        trained = not (config.algorithm.mask_truncated and attempt.trajectory.sequences[-1].finish_reason == "length")
        score = attempt.score
        return SimpleNamespace(parts=parts, reward=score.reward, turn_rewards=score.turn_rewards, trained=trained)

    def _set_advantages(self, groups):
        algorithm = self.config.algorithm
        for group in groups:
            rewards = np.array([trace.reward - sum(s.penalty.sum() for s in trace.parts) for trace in group])
            for i, trace in enumerate(group):
                if algorithm.advantage == "gae":
                    self._set_gae(trace)
                    continue
                baseline = np.delete(rewards, i).mean() if algorithm.advantage == "leave_one_out" else rewards.mean()
                scale = rewards.std(ddof=algorithm.std == "sample") + 1e-6 if algorithm.advantage == "z_score" else 1
                for s in trace.parts:
                    s.advantages = np.full(LENGTH, (rewards[i] - baseline) / scale)
        parts = [s for group in groups for trace in group if trace.trained for s in trace.parts]
        every = np.concatenate([s.advantages[s.mask] for s in parts])
        for s in parts:
            if algorithm.whiten:
                s.advantages = (s.advantages - every.mean()) / every.std(ddof=1)
            if algorithm.positive_only:
                s.advantages = s.advantages.clip(0)

    def _set_gae(self, trace):
        gamma, lam = self.config.algorithm.gamma, self.config.algorithm.gae_lambda
        reward, next_value, advantage = trace.reward - sum(trace.turn_rewards), 0, 0
        unpaid = list(trace.turn_rewards)
        for s in reversed(trace.parts):
            s.advantages = np.zeros(LENGTH)
            for t in np.flatnonzero(s.mask)[::-1]:
                if unpaid and not s.mask[t + 1 : t + 2].any():
                    reward += unpaid.pop()
                advantage = reward - s.penalty[t] + gamma * next_value - s.values[t] + gamma * lam * advantage
                s.advantages[t], next_value, reward = advantage, s.values[t], 0
            s.returns = s.advantages + s.values

    def _shares(self, batch, field):
        """Each sequence, and the weight in the loss of each of its tokens."""
        counts = [sum(getattr(s, field).sum() for s in trace.parts) for trace in batch]
        for trace, count in zip(batch, counts, strict=True):
            each = {"trajectory_mean": max(count, 1), "constant": self.budget}.get(self.config.algorithm.reduction)
            for s in trace.parts:
                yield s, getattr(s, field) / (each * np.count_nonzero(counts) if each else sum(counts))

    def _sequence_loss(self, hidden, table, s, shares):
        config, algorithm, s = self.config, self.config.algorithm, SimpleNamespace(**s)
        whole = jax.nn.log_softmax(hidden @ table.T / s.temperature)
        logprobs, entropy = picked(whole, s.ids), -(jnp.exp(whole) * whole).sum(1)
        advantages, exact_teacher = s.advantages, config.distill.estimator == "exact"
        if config.distill.teacher and not exact_teacher:
            advantages += config.distill.coef * (picked(s.teacher, s.ids) - s.old)
        ratio = jnp.exp((logprobs - s.old).mean(where=s.mask) if algorithm.objective == "gspo" else logprobs - s.old)
        bounded = jnp.clip(ratio, 1 - algorithm.clip_low, 1 + algorithm.clip_high)
        if self.objective:
            loss = self.objective(logprobs, advantages, entropy)
        elif algorithm.objective == "cispo":
            loss = -jax.lax.stop_gradient(bounded) * advantages * logprobs
        else:
            loss = -jnp.minimum(ratio * advantages, bounded * advantages)
            if algorithm.dual_clip:
                loss = jnp.where(advantages < 0, jnp.minimum(loss, -algorithm.dual_clip * advantages), loss)
        loss = loss * s.importance - algorithm.entropy_coef * entropy
        if config.kl.estimator == "exact":
            kl = (jnp.exp(whole) * (whole - s.reference)).sum(1)
            loss += config.kl.coef * jnp.minimum(kl, config.kl.clamp or np.inf)
        elif config.kl.placement == "loss":
            loss += config.kl.coef * sampled_kl(config, logprobs, picked(s.reference, s.ids), jnp)
        if exact_teacher:
            loss += config.distill.coef * (jnp.exp(whole) * (whole - s.teacher)).sum(1)
        return loss @ shares

    def _update_policy(self, batch):
        (forward, backward), params, results = passes("qwen3"), self.weights["policy"], []
        for s, shares in self._shares(batch, "kept"):
            hidden = forward(params, s.ids)
            loss, (d_hidden, d_table) = self._sequence_gradient(hidden, params["lm_head.weight"], vars(s), shares)
            results.append((loss, backward(params, s.ids, d_hidden) | {"lm_head.weight": d_table}))
        return self._adam("policy", self.config.optimizer, results)

    def _update_critic(self, batch):
        (forward, backward), params, clip = passes("qwen3"), self.weights["critic"], self.config.critic.value_clip
        results = []
        for s, shares in self._shares(batch, "mask"):
            values = values_of(params, s.ids)
            errors = np.square([values - s.returns, values.clip(s.values - clip, s.values + clip) - s.returns])
            slopes = np.float32(shares * (values - s.returns) * (errors[0] >= errors[1]))
            grads = backward(body_of(params), s.ids, np.outer(slopes, params["value_head.weight"]))
            grads["value_head.weight"] = slopes @ np.asarray(forward(body_of(params), s.ids))
            grads["value_head.bias"] = slopes.sum(keepdims=True)
            results.append((shares @ errors.max(0) / 2, {name: grads[name] for name in params}))
        return self._adam("critic", self.config.critic.optimizer, results)

    def _adam(self, role, settings, results):
        loss, grads = jax.tree.map(lambda *parts: sum(parts), *jax.device_get(results))
        (mu, nu, count), b1, b2 = self.moments[role], settings.b1, settings.b2
        mu = {name: b1 * mu[name] + (1 - b1) * grad for name, grad in grads.items()}
        nu = {name: b2 * nu[name] + (1 - b2) * grad**2 for name, grad in grads.items()}
        self.moments[role] = mu, nu, (count := count + 1)
        rate = settings.learning_rate / (1 - b1**count)
        self.weights[role] = {
            name: value - rate * mu[name] / (np.sqrt(nu[name] / (1 - b2**count)) + settings.eps)
            for name, value in self.weights[role].items()
        }
        return loss
