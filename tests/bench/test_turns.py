import pytest
import torch

from fusewright.bench.turns import take_turns, time_steps
from fusewright.runtime.dispatch import forced_backend

CPU = torch.device("cpu")


def test_contestants_rotate_and_keep_their_first_turn_with_the_median_time():
    events, times = [], iter([9.0, 5.0, 1.0, 2.0])

    def measure(name):
        events.append(name)
        return {"wall_ms": next(times), "place": len(events)}

    results = take_turns({"a": 3, "b": 1}, measure, lambda name: events.append(f"{name} is done"))
    assert events == ["a", "b", "b is done", "a", "a", "a is done"]
    assert results == {
        "a": {"wall_ms": 2.0, "turns_ms": [9.0, 1.0, 2.0], "place": 1},
        "b": {"wall_ms": 5.0, "turns_ms": [5.0], "place": 2},
    }


def test_one_failed_turn_fails_the_contestant():
    turns = iter([{"wall_ms": 1.0}, {"failed": "no memory"}, {"wall_ms": 1.0}])
    assert take_turns({"a": 3}, lambda name: next(turns)) == {"a": {"failed": "no memory"}}


def test_a_broken_rival_is_recorded_and_triton_runs_forced():
    seen = set()

    def prepare(name):
        if name == "broken":
            raise RuntimeError("no kernel")
        return None if name == "absent" else (lambda: seen.add((name, forced_backend())), {"peak_mib": 1.0})

    results = time_steps(dict.fromkeys(["fusewright", "broken", "absent", "triton"], 2), prepare, CPU)
    assert list(results) == ["fusewright", "broken", "triton"]
    assert results["broken"] == {"failed": "RuntimeError: no kernel"}
    assert results["triton"]["peak_mib"] == 1.0 and len(results["triton"]["turns_ms"]) == 2
    assert seen == {("fusewright", forced_backend()), ("triton", "triton")}


@pytest.mark.parametrize("name", ["fusewright", "triton"])
def test_our_own_failure_ends_the_race(name):
    with pytest.raises(ZeroDivisionError):
        time_steps({name: 1}, lambda name: 1 / 0, CPU)
