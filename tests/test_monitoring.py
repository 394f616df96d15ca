"""What a run reports while it trains: the time left, and curves of its metrics."""

from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from engine import time_left, train
from engine.time_left import TimeLeft
from tests.conftest import QUICK, open_world, same_weights


@pytest.mark.parametrize(("views", "cached"), [(3, False), (3, True), (None, False)])
def test_the_first_estimate_is_near_the_time_that_a_simulated_run_takes(views, cached):
    """A step takes 0.1 s, and 0.25 s more for each view whose features are not yet cached."""
    rng, seen, feature_seconds = np.random.default_rng(0), set(), []
    for epoch in range(12):
        for images in rng.permutation(1600).reshape(-1, 8).tolist():
            drawn = {(image, rng.integers(views) if views else epoch) for image in images}
            feature_seconds.append(0 if cached else 0.25 * len(drawn - seen))
            seen |= drawn
    feature_clock = np.cumsum([0, *feature_seconds])
    clock = 30 + 0.1 * np.arange(2401) + feature_clock

    sampler = SimpleNamespace(per_epoch=200, views=views, batch_size=8)
    estimate = TimeLeft(sampler, 0, 2400, later_images=8 * 500)
    for done in (20, 40):
        assert estimate.seconds() is None
        estimate.record(done, clock[done], feature_clock[done])
    assert estimate.seconds() == pytest.approx(clock[-1] - clock[40] + 0.1 * 500, rel=0.03)


def test_curves_and_the_time_left_appear_and_change_no_weight(
    trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(train, "EVALUATE_EVERY", 0)
    monkeypatch.setattr(train, "EVALUATION_SHARE", float("inf"))
    monkeypatch.setattr(time_left, "LOG_AFTER", 2)
    monkeypatch.setattr(TimeLeft, "forget", lambda self: None)
    start = ["--checkpoint", trained / "task1"]
    open_world("--benchmark", "scenes", *start, "--output", tmp_path, *QUICK, "--log-every", 1)
    assert same_weights(tmp_path / "task2", trained / "task2")
    assert capsys.readouterr().out.count("left in this task") == 1
    for stage in ("train", "replay"):
        events = EventAccumulator(str(tmp_path / "task2/tensorboard" / stage)).Reload()
        for name in ("test/map_both", "test/unknown_recall"):
            assert [point.step for point in events.Scalars(name)] == [1, 2]
