"""`time_budget`, on a simulated clock that advances with each training step."""

import signal
from types import SimpleNamespace

import pytest
from run_helpers import assert_same_run, interrupt_run
from synthetic_images import draw_bars

import bridgematch as bm
from bridgematch.methods import base, budget
from bridgematch.training.matching import MatchingModule
from bridgematch.training.velocity import VelocityModule

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")

SOURCE, TARGET = (bm.sample_toy(name, 200) for name in ("normal", "moons"))


@pytest.fixture
def clock(monkeypatch):
    """A step takes `step_seconds`, and a pair 0.01 s. 100 s is a compute ratio of 1."""
    clock = SimpleNamespace(now=0.0, step_seconds=1.0)
    compute_gradients, simulate = MatchingModule.compute_gradients, VelocityModule.simulate

    def compute_timed_gradients(*arguments):
        clock.now += clock.step_seconds
        return compute_gradients(*arguments)

    def simulate_timed(module, x, *arguments):
        clock.now += 0.01 * len(x)
        return simulate(module, x, *arguments)

    monkeypatch.setattr(MatchingModule, "compute_gradients", compute_timed_gradients)
    monkeypatch.setattr(VelocityModule, "simulate", simulate_timed)
    for module in (base, budget):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(
        budget, "measure_compute_scale", lambda _, seconds: budget.ComputeScale(seconds / 100)
    )
    return clock


@pytest.mark.parametrize(
    "method, settings",
    [
        ("icfm", {}),
        ("dsbm_imf", {"iterations": 2, "pairs": 500, "solver_steps": 2}),
        ("alpha_dsbm", {"iterations": 2, "pairs": 100, "refresh": 5, "solver_steps": 2}),
    ],
)
def test_fit_uses_its_budget(clock, method, settings):
    bm.fit(SOURCE, TARGET, method, time_budget=150, batch_size=8, device="cpu", **settings)
    assert 120 < clock.now <= 150


def test_larger_budget_gives_a_wider_network(clock):
    images = draw_bars(8, 0, False, side=8), draw_bars(8, 1, True, side=8)
    widths = [
        bm.fit(*images, "asbm", extractor=None, steps=1, time_budget=seconds).settings["width"]
        for seconds in (10, 1000)
    ]
    assert widths == [24, 48]


def test_budget_below_the_fixed_costs_is_rejected(clock):
    with pytest.raises(bm.InputError, match="Raise time_budget"):
        bm.fit(SOURCE, TARGET, "dsbm_imf", time_budget=100, batch_size=8, device="cpu")


def test_run_resumes_exactly_on_a_slower_machine(clock, cli, monkeypatch, brief_reports):
    arguments = ["method=icfm", "time_budget=60", "method.batch_size=8", "data.rows=200"]
    arguments += ["data.test_rows=50", "steps_per_execution=4", "device=cpu"]
    cli("train", *arguments, "output=whole")
    interrupt_run(cli, monkeypatch, [*arguments, "output=cut"], signal.SIGINT, lambda _: 30)
    clock.step_seconds = 3.0
    cli("train", "resume=cut", "device=cpu")
    assert_same_run("whole", "cut")


def test_mixture_warns_that_it_ignores_the_budget():
    with pytest.warns(UserWarning, match="time_budget has no effect"):
        bm.fit(SOURCE, TARGET, time_budget=5, steps=2, components=2, check=False)


def test_compute_ratio_is_proportional_to_the_budget(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    short, long = (budget.measure_compute_scale(base.CPU, seconds) for seconds in (10, 30))
    assert long.ratio == pytest.approx(3 * short.ratio) and short.ratio > 0
