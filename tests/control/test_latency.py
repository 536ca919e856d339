from collections import Counter

import pytest

from jaxrl.appo_config import AppoConfig, LatencyConfig, condition
from jaxrl.control.latency import ActionQueue
from jaxrl.errors import UserError
from jaxrl.flags import load_config


def timeline(delays, ordering, hold, frames=20):
    """Decisions A, B, ... come on frames 0, 4, ... with these delays in frames. `.` is the no-op."""
    config = LatencyConfig(kind="fixed", ordering=ordering, hold=hold)
    queue, applied = ActionQueue(config, 60, 4, noop="."), ""
    for frame in range(frames):
        if frame % 4 == 0 and frame // 4 < len(delays):
            config.mean_ms = delays[frame // 4] * 1000 / 60
            assert queue.issue("ABCD"[frame // 4]) == delays[frame // 4]
        applied += queue.advance()
    return applied


# Worked out from the rules. The actions are ready on frames:
IN_ORDER = [3, 6, 3, 0]  # 3, 10, 11, 12
OVERTAKEN = [9, 1, 6]  # 9, 5, 14
TOGETHER = [8, 4, 0]  # 8, 8, 8


@pytest.mark.parametrize(
    ("delays", "ordering", "one_stride", "held", "one_frame"),
    [
        (IN_ORDER, "latest_ready", "...AAAA...BCDDDD....", "...AAAAAAABCDDDDDDDD", "...A......BCD......."),
        (IN_ORDER, "issue_order_fifo", "...AAAA...BCDDDD....", "...AAAAAAABCDDDDDDDD", "...A......BCD......."),
        (OVERTAKEN, "latest_ready", ".....BBBBAAAA.CCCC..", ".....BBBBAAAAACCCCCC", ".....B...A....C....."),
        (OVERTAKEN, "issue_order_fifo", ".........ABBBBCCCC..", ".........ABBBBCCCCCC", ".........AB...C....."),
        (TOGETHER, "latest_ready", "........CCCC........", "........CCCCCCCCCCCC", "........C..........."),
        (TOGETHER, "issue_order_fifo", "........ABCCCC......", "........ABCCCCCCCCCC", "........ABC........."),
    ],
)
def test_the_action_on_each_frame(delays, ordering, one_stride, held, one_frame):
    assert timeline(delays, ordering, "hold_one_stride") == one_stride
    assert timeline(delays, ordering, "hold") == held
    assert timeline(delays, ordering, "one_frame_then_noop") == one_frame


def delays_of(config, count=20_000, stream=()):
    queue, delays = ActionQueue(config, 60, 4, stream, noop=0), []
    for _ in range(count):
        delays.append(queue.issue(1))
        for _ in range(4):
            queue.advance()
    return delays, queue.idle_frames / (4 * count)


def test_the_published_delays_are_3_to_6_frames_equally_often():
    delays, idle = delays_of(load_config("appo_latency:published").latency)
    shares = {delay: count / len(delays) for delay, count in Counter(delays).items()}
    assert shares.pop(2, 0) < 0.002
    assert shares == pytest.approx(dict.fromkeys((3, 4, 5, 6), 0.25), abs=0.01)
    assert idle == pytest.approx(10 / 64, abs=0.005)  # the mean of max(0, next delay - this delay), over 4


def test_normal_delays_are_clamped_and_then_rounded_up():
    delays, _ = delays_of(LatencyConfig(kind="normal", mean_ms=4000 / 60, std_ms=1000 / 60, min_ms=50, max_ms=100))
    shares = {delay: count / len(delays) for delay, count in Counter(delays).items()}
    assert shares == pytest.approx({3: 0.1587, 4: 0.3413, 5: 0.3413, 6: 0.1587}, abs=0.01)


@pytest.mark.parametrize(("ms", "frames"), [(0, 0), (0.1, 1), (33.3, 2), (33.4, 3), (50, 3), (100, 6)])
def test_fixed_delays_round_up(ms, frames):
    assert delays_of(LatencyConfig(kind="fixed", mean_ms=ms), 1)[0] == [frames]


def test_a_delay_for_each_episode_lasts_until_the_reset_which_empties_the_queue():
    queue, episodes = ActionQueue(LatencyConfig(per_episode=True, hold="hold"), 60, 4, noop=0), []
    for _ in range(40):
        episodes.append({queue.issue(1) for _ in range(5)})
        assert [queue.advance() for _ in range(7)][-1] == 1
        queue.issue(2)
        queue.reset()
        assert [queue.advance() for _ in range(16)] == [0] * 16
    assert {len(delays) for delays in episodes} == {1}
    assert set.union(*episodes) == {3, 4, 5, 6}


def test_delays_follow_their_own_seed_and_stream():
    first = delays_of(LatencyConfig(), 50, [1])
    assert first == delays_of(LatencyConfig(), 50, [1])
    assert first != delays_of(LatencyConfig(), 50, [2])
    assert first != delays_of(LatencyConfig(seed=1), 50, [1])


def test_conditions_are_in_frames():
    for frames in range(6):
        assert set(delays_of(condition(f"fixed_{frames}", AppoConfig()), 5)[0]) == {frames}
    assert set(delays_of(condition("uniform_2_6", AppoConfig()), 500)[0]) == {3, 4, 5, 6}
    delays, _ = delays_of(condition("normal_4_1", AppoConfig()), 5000)
    assert sum(delays) / len(delays) == pytest.approx(4.5, abs=0.05)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("env.obs_fps=25", "must divide env.env_fps"),
        ("env.obs_fps=200", "must divide env.env_fps"),
        ("latency.min_ms=-5", "latency.min_ms must be at least 0"),
        ("latency.min_ms=200", "above latency.max_ms"),
        ("eval.conditions=fixed_-1", "not negative"),
        ("eval.conditions=uniform_6_2", "no latency condition"),
        ("appo.advantage=vtrace", "appo.normalise_returns=false"),
        ("latency.mean_ms=0", "no effect with latency.kind=uniform"),
        ("appo.rollout=48", "must divide appo.batch_size"),
    ],
)
def test_refusals(flag, message):
    with pytest.raises(UserError, match=message):
        load_config("appo_latency", [f"--config.{flag}"])
