"""A whole iteration against the method written out in torch, with plain loops and its own convolutions and GRU."""

import jax
import numpy as np
import pytest

pytest.importorskip("ale_py", reason="needs the atari extra")
torch = pytest.importorskip("torch", reason="the oracle runs on torch")

from jaxrl.appo_config import AppoConfig, EnvConfig, LearnerConfig, NetworkConfig
from jaxrl.control.learner import Learner, State, data_mesh
from jaxrl.control.network import Network
from jaxrl.control.rollouts import Rollout
from jaxrl.kernels.convolution import as_taps, convolve, convolve_image

F = torch.nn.functional
T, DEPTH, WIDTH, UPDATES = 5, 2, 8, 10


def random_batch(memory_size):
    random, lead = np.random.default_rng(0), (2, 4)
    return Rollout(
        frames=random.integers(256, size=(*lead, DEPTH + T, 84, 84), dtype=np.uint8),
        stacks=np.sort(random.integers(DEPTH + T, size=(*lead, T + 1, DEPTH), dtype=np.int32)),
        memories=random.normal(size=(*lead, 2, memory_size)).astype("f"),
        actions=random.integers(6, size=(*lead, T), dtype=np.int32),
        # Ratios within the clip, outside it, and beyond the clamp at 20.
        logprobs=-random.choice([1.7, 1.8, 1.0, 2.5, 7.0], (*lead, T)).astype("f"),
        values=random.normal(size=(*lead, T)).astype("f") * random.choice([0.2, 6], (*lead, T)).astype("f"),
        rewards=random.integers(-1, 3, (*lead, T)).astype("f"),
        ended=random.random((*lead, T)) < 0.2,
        versions=np.sort(random.integers(UPDATES - 4, UPDATES + 1, (*lead, T), dtype=np.int32)),
    )


def merged(samples):
    """Mean and deviation, after a start of mean 0, variance 1 and count 1."""
    n, mean = len(samples), samples.mean(0)
    return mean * n / (n + 1), ((1 + samples.var(0) * n + mean**2 * n / (n + 1)) / (n + 1) + 1e-5).sqrt()


def forward(p, x, memory, ended):
    """One rollout: T + 1 observations."""
    act = F.relu if "gru_input.weight" in p else F.elu
    first = p["conv1.weight"].reshape(2, 2, DEPTH, 4, 4, 32).permute(5, 2, 0, 3, 1, 4).reshape(32, DEPTH, 8, 8)
    x = act(F.conv2d(x, first, p["conv1.bias"], 4))
    x = act(F.conv2d(x, p["conv2.weight"].permute(3, 2, 0, 1), p["conv2.bias"], 2))
    x = act(F.conv2d(x, p["conv3.weight"].permute(3, 2, 0, 1), p["conv3.bias"], 1))
    x = act(x.permute(0, 2, 3, 1).flatten(1) @ p["dense.weight"] + p["dense.bias"])
    if "gru_input.weight" in p:
        gru = (p["gru_input.weight"].T, p["gru_memory.weight"].T, p["gru_input.bias"], p["gru_memory.bias"])
        state, outputs = memory[:1], []
        for t in range(T):
            outputs.append(torch.gru_cell(x[t : t + 1], state, *gru))
            state = outputs[-1] * (not ended[t])
        x = torch.cat([*outputs, torch.gru_cell(x[T:], memory[1:], *gru)])
    return x @ p["policy.weight"] + p["policy.bias"], (x @ p["value.weight"] + p["value.bias"])[:, 0]


def plain_iteration(params, batch, vtrace):
    p = {name: torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True) for name, x in params.items()}
    b = Rollout(*(torch.tensor(x).flatten(0, 1) for x in batch))
    pixels = torch.stack([frames[stacks] for frames, stacks in zip(b.frames, b.stacks, strict=True)]).double() / 255
    mean, deviation = merged(pixels.flatten(0, 1))
    pixels, valid = ((pixels - mean) / deviation).clamp(-5, 5), UPDATES - b.versions < 4

    def run(rows):
        logits, values = zip(*(forward(p, pixels[r], b.memories[r].double(), b.ended[r]) for r in rows), strict=True)
        return torch.stack(logits)[:, :T], torch.stack(values)

    advantages, returns = torch.zeros(2, 8, T, dtype=torch.float64)
    if not vtrace:
        values = torch.cat([b.values, run(range(8))[1][:, T:].detach()], 1).clamp(-5, 5) * (1 + 1e-5) ** 0.5
        for r in range(8):
            later = 0
            for t in reversed(range(T)):
                gamma = 0 if b.ended[r, t] else 0.99
                advantages[r, t] = later = b.rewards[r, t] + gamma * (values[r, t + 1] + 0.95 * later) - values[r, t]
        returns = advantages + values[:, :T]
        mean, deviation = merged(returns[valid])
        returns = ((returns - mean) / deviation).clamp(-5, 5)

    adam, lines = torch.optim.Adam(p.values(), eps=1e-5), []
    for update, rows in enumerate([[0, 1, 2, 3], [4, 5, 6, 7]] * 2):
        logits, values = run(rows)
        policy, mask = torch.distributions.Categorical(logits=logits), valid[rows]
        ratio = (policy.log_prob(b.actions[rows]) - b.logprobs[rows]).exp().clamp(0.05, 20)
        for i, r in enumerate(rows if vtrace else []):
            v, later = values[i].detach(), values[i, T].item()
            for t in reversed(range(T)):
                gamma, rho = 0 if b.ended[r, t] else 0.99, min(1, ratio[i, t].item())
                advantages[r, t] = rho * (b.rewards[r, t] + gamma * later - v[t])
                later = v[t] + rho * (b.rewards[r, t] + gamma * v[t + 1] - v[t]) + gamma * rho * (later - v[t + 1])
                returns[r, t] = later
        own, ratio, now, old = advantages[rows][mask], ratio[mask], values[:, :T][mask], b.values[rows][mask]
        own, target = (own - own.mean()) / own.std().clamp_min(1e-7), returns[rows][mask]
        loss = -torch.min(ratio * own, ratio.clamp(1 / 1.1, 1.1) * own).mean() - 0.003 * policy.entropy()[mask].mean()
        loss = loss + 0.5 * torch.max((now - target) ** 2, (old + (now - old).clamp(-0.2, 0.2) - target) ** 2).mean()
        adam.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = 3.03e-4 * (1 - (UPDATES + update) / 20) * valid.double().mean().item()
        lines.append((loss.item(), torch.cat([x.grad.flatten() for x in p.values()]).norm().item()))
        if vtrace:
            assert torch.nn.utils.clip_grad_norm_(p.values(), 0.05) > 0.05
        adam.step()
    return {name: x.detach().numpy() for name, x in p.items()}, np.mean(lines, 0), 1 - valid.double().mean().item()


# One CPU device has threads and its own convolutions. Two run the program that accelerators do.
@pytest.mark.parametrize(
    ("advantage", "core", "devices"), [("gae", "none", 1), ("vtrace", "gru", 1), ("vtrace", "gru", 2)]
)
def test_an_iteration_matches_the_plain_method(advantage, core, devices):
    appo = LearnerConfig(rollout=T, batch_size=4 * T, mini_batches=2, max_policy_lag=4, devices=devices)
    appo.advantage, appo.normalise_returns = advantage, advantage == "gae"
    config = AppoConfig(
        steps=210, env=EnvConfig(frame_stack=DEPTH), network=NetworkConfig(core=core, width=WIDTH), appo=appo
    )
    if core == "gru":
        config.network.activation, config.optimizer.clip_norm = "relu", 0.05
    network = Network(config, 6)
    state, batch = State.start(network), random_batch(network.memory_size)
    learner = Learner(network, data_mesh(config.appo), state, UPDATES)
    metrics = learner.learn(batch, UPDATES // 2 * appo.batch_size)

    params, (loss, norm), masked = plain_iteration(state.trained.params, batch, advantage == "vtrace")
    assert masked > 0.1
    assert [metrics[key] for key in ("loss", "grad_norm", "policy_lag/masked")] == pytest.approx(
        [loss, norm, masked], 1e-4
    )
    for name, expected in params.items():
        moved = expected - state.trained.params[name]
        assert np.linalg.norm(learner.state.trained.params[name] - expected) < 2e-3 * np.linalg.norm(moved), name


def test_the_published_network_is_orthogonal_with_1_7_million_weights():
    params = Network(AppoConfig(), 6).start().params
    assert sum(x.size for x in params.values()) == 24_608 + 32_832 + 36_928 + 1_606_144 + 3_078 + 513
    first = params["conv1.weight"].reshape(-1, 32)
    np.testing.assert_allclose(first.T @ first, np.eye(32), atol=1e-5)


@pytest.mark.parametrize(("side", "size", "stride"), [(21, 2, 1), (20, 4, 2), (9, 3, 1)])
def test_the_cpus_convolution_has_the_values_and_gradients_of_xlas(side, size, stride):
    random = np.random.default_rng(0)
    new_side = (side - size) // stride + 1
    shapes = (side, side, 3), (size, size, 3, 5), (new_side, new_side, 5)
    image, kernel, d_out = (random.standard_normal(shape, np.float32) for shape in shapes)

    def with_gradients(function):
        out, backward = jax.vjp(function, image, kernel)
        return out, *backward(d_out)

    def both():
        ours = with_gradients(lambda image, kernel: convolve_image(image, as_taps(kernel, stride), stride))
        return ours, with_gradients(lambda image, kernel: convolve(image[None], kernel, stride)[0])

    for ours, theirs in zip(*jax.jit(both)(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
