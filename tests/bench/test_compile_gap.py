import random
from itertools import count
from unittest import mock

import pytest

import fusewright as fw
from fusewright.bench import compile_gap
from fusewright.bench.tables import tables
from fusewright.train import loop
from tests.support.models import make_batch, tiny


def test_each_step_is_charged_to_the_side_that_took_it():
    def slowed(function, seconds):
        def call(*args, **kwargs):
            spent.append(seconds)
            return function(*args, **kwargs)

        return call

    model, spent, ticks = tiny("llama", num_hidden_layers=2), [], count()
    fw.patch(model)
    for layer in model.model.layers:
        layer._compiled_call_impl = slowed(layer._call_impl, 0.001)
    model.loss_function = slowed(model.loss_function, 0.003)
    with mock.patch.object(loop, "time", perf_counter=lambda: 0.1 * next(ticks) + sum(spent)):
        gap = compile_gap.measure(model, lambda steps: [make_batch()["input_ids"]] * steps, 7, 1e-5)
    assert gap == pytest.approx({"pairs": 7, "step_ms": 100, "mean_ms": 5, "median_ms": 5, "low_ms": 5, "high_ms": 5})
    row = {"case": "toy", "bound": "step", "results": {"both": {"wall_ms": 105, "compile_gap": gap}}}
    assert tables({"rows": [row]})[-1].rows == [["toy", "7", "+5.00%", "+5.00%", "+5.00% to +5.00%"]]


@pytest.mark.parametrize("pairs", [40, 200])
def test_the_interval_holds_the_true_gap_under_drift_and_outliers(pairs):
    noise, order, held = random.Random(0), [True, False, False, True] * (pairs // 2), []
    for _ in range(400):
        seconds = [1 + step * 1e-5 + 1e-3 * (on + noise.paretovariate(1)) for step, on in enumerate(order)]
        gap = compile_gap.summary(seconds, order)
        held.append(gap["low_ms"] <= 1 <= gap["high_ms"])
    assert 0.93 <= sum(held) / len(held) <= 0.98


def test_a_rare_cost_shows_in_the_mean_and_too_few_pairs_are_refused():
    gap = compile_gap.summary([1.06, 1] + [1, 1] * 5, [True, False] * 6)
    assert (gap["median_ms"], gap["mean_ms"]) == pytest.approx((0, 10))
    with pytest.raises(ValueError, match="at least 6"):
        compile_gap.summary([1, 1] * 5, [True, False] * 5)
