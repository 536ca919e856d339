from jaxrl.hosts.liveness import TICK_SECONDS, Fault, Liveness

TICKS = int(5 / TICK_SECONDS)


def first_fault(liveness, ticks, between=lambda: None, heard=(1, 2), unreachable=()):
    for _ in range(ticks):
        for host in heard:
            liveness.heard_from(host)
        between()
        if fault := liveness.tick(unreachable):
            return fault
    return None


def test_a_host_that_is_behind_at_every_tick_but_in_a_new_command_is_healthy():
    def next_command():
        liveness.start_command(range(3))
        liveness.finished_command(0)

    liveness = Liveness([1, 2], timeout=5)
    assert first_fault(liveness, 10 * TICKS, next_command) is None


def test_a_long_command_counts_against_a_host_only_once_another_has_finished_it():
    liveness = Liveness([1, 2], timeout=5)
    liveness.start_command(range(3))
    assert first_fault(liveness, 10 * TICKS) is None
    liveness.finished_command(1)
    liveness.finished_command(2)
    assert first_fault(liveness, TICKS) is None
    assert first_fault(liveness, TICKS) == Fault(0, "has been behind the others for 5 s (hosts.timeout)")


def test_a_host_that_has_not_connected_yet_has_not_gone():
    liveness = Liveness([1, 2], timeout=5)
    assert first_fault(liveness, TICKS, heard=[1], unreachable=[2]) is None and not liveness.all_joined
    fault = first_fault(liveness, TICKS, heard=[1], unreachable=[2])
    assert fault == Fault(2, "has been silent for 5 s (hosts.timeout)", has_gone=False)
