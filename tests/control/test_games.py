"""The real emulator. The oracle is ale-py's own Gymnasium environment, stepped frame by frame."""

import numpy as np
import pytest

ale_py = pytest.importorskip("ale_py", reason="needs the atari extra")

import cv2
import gymnasium

from jaxrl.appo_config import AppoConfig, EnvConfig, LatencyConfig, LearnerConfig
from jaxrl.control.game import Game, Play, find_rom
from jaxrl.control.rollouts import Recorder
from jaxrl.control.wrapper import LatencyWrapper
from jaxrl.errors import UserError

NONE = LatencyConfig(kind="fixed", mean_ms=0)
ACTIONS = np.random.default_rng(0).integers(6, size=10_000).tolist()


def plain():
    env = ale_py.AtariEnv("demon_attack", obs_type="grayscale", frameskip=1, repeat_action_probability=0.0)
    env.reset()
    return env


def small(screen):
    return cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize(("stack_by", "depth"), [("frame", 12), ("decision", 3), ("frame", 2)])
def test_at_zero_delay_a_game_is_the_plain_emulators(stack_by, depth):
    game, env = Game(EnvConfig(noops=0, stack_by=stack_by, frame_stack=depth)), plain()
    game.start(Play(NONE, 0, ()))
    screen, _, _, _, info = env.step(1)
    frames, score, episodes, over = [small(screen)] * depth, 0, 0, False
    for action in ACTIONS:
        signs, lives = 0, info["lives"]
        for frame in range(4):
            screen, points, over, _, info = env.step(action)
            signs, score = signs + np.sign(points), score + points
            frames += [small(screen)] * (stack_by == "frame" or frame == 3)
            if ended := over or info["lives"] < lives:
                frames, episodes = [small(screen)] * depth, episodes + 1
                break
        outcome = game.step(action)
        assert outcome[:2] == (signs, ended)
        np.testing.assert_array_equal(game.stack, frames[-depth:])
        if over or (depth != 12 and episodes):
            break
    assert episodes
    if depth == 12:
        assert over and score > 0 and episodes > 1
        assert (outcome.result["score"], outcome.result["episodes"]) == (score, episodes)


@pytest.mark.parametrize(("name", "height"), [("Riverraid", 210), ("AirRaid", 250)])
def test_a_frame_is_the_whole_screen_shrunk_when_it_scrolls_or_is_taller(name, height):
    game = Game(EnvConfig(game=name, frame_stack=1))
    game.start(Play(NONE, 0, ()))
    assert game.ale.getScreenDims()[0] == height
    for action in ACTIONS[:80]:
        game.step(action)
        np.testing.assert_array_equal(game.stack[0], small(game.ale.getScreenGrayscale()))


def test_a_delayed_game_is_the_plain_one_with_its_actions_shifted():
    game, env = Game(EnvConfig(noops=0, life_ends_episode=False)), plain()
    game.start(Play(LatencyConfig(kind="fixed", mean_ms=100), 0, (), max_frames=400))
    for action in [1, *[0] * 6, *np.repeat(ACTIONS[:100], 4)[:-6]]:
        screen = env.step(action)[0]
    results = [game.step(action).result for action in ACTIONS[:100]]
    np.testing.assert_array_equal(game.ale.getRAM(), env.ale.getRAM())
    np.testing.assert_array_equal(game.stack[-1], small(screen))
    assert results[:-1] == [None] * 99
    assert [results[-1][key] for key in ("frames", "truncated", "delay_frames")] == [400, True, 6]


def test_the_wrapper_on_a_gymnasium_environment():
    wrapped, env = LatencyWrapper(plain(), LatencyConfig(kind="fixed", mean_ms=30)), plain()
    wrapped.reset(seed=0)
    env.reset(seed=0)
    earned = 0
    for before, action in zip([0, *ACTIONS], ACTIONS[:200], strict=False):
        observation, reward, _, _, info = wrapped.step(action)
        applied = [before, before, action, action]
        assert info["latency"] == {"delay_frames": 2, "applied_actions": applied, "queue_length": 0}
        steps = [env.step(one) for one in applied]
        np.testing.assert_array_equal(observation, steps[-1][0])
        assert reward == sum(step[1] for step in steps)
        earned += reward
    assert earned
    with pytest.raises(UserError, match="must divide"):
        LatencyWrapper(env, obs_fps=25)
    with pytest.raises(UserError, match="frameskip=1"):
        LatencyWrapper(gymnasium.make("ALE/DemonAttack-v5"))


@pytest.mark.parametrize("stack_by", ["frame", "decision"])
def test_a_rollout_gives_back_the_stacks_that_the_policy_saw(stack_by):
    config = AppoConfig(env=EnvConfig(max_frames=70, stack_by=stack_by), appo=LearnerConfig(rollout=16))
    seen, memories = [], []

    def decide(stacks, memory):
        seen.append(stacks.copy())
        memories.append(memory[:, 0])
        return np.log([[0.1, 0.5, 0.1, 0.1, 0.1, 0.1]] * 2), np.zeros(2), memory + 1, len(seen)

    recorder = Recorder(config, range(2), 1, ())
    try:
        rounds = [recorder.record(decide) for _ in range(3)]
    finally:
        recorder.actor.close()
    for number, slot in np.ndindex(2, 2):
        rollout, results = rounds[number][slot]
        np.testing.assert_array_equal(rollout.frames[rollout.stacks], np.array(seen)[16 * number :, slot][:17])
        np.testing.assert_allclose(np.exp(rollout.logprobs), np.where(rollout.actions == 1, 0.5, 0.1), 1e-6)
        assert rollout.versions.tolist() == list(range(16 * number + 1, 16 * number + 17))
        # 70 frames end within the 18th decision.
        assert np.flatnonzero(rollout.ended).tolist() == [[], [1]][number]
        assert [result["frames"] for result in results] == [[], [70]][number]
        assert rollout.memories[:, 0].tolist() == [[0, 16], [16, 14]][number]


def test_games_by_name():
    for name in ("DemonAttack", "demon_attack", "ALE/DemonAttack-v5", "DemonAttackNoFrameskip-v4", "Demon Attack"):
        assert find_rom(name) == "demon_attack"
    assert len(Game(EnvConfig(game="Breakout")).actions) == 4
    with pytest.raises(UserError, match="Did you mean demon_attack"):
        find_rom("DemonAtack")
    with pytest.raises(UserError, match="no single-player"):
        find_rom("Combat")
