"""The training step compiles whole, never synchronises with the host, and can be replayed."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from mock_device import DEVICE, Generator, MockDevice
from synthetic_images import draw_bars, save_extractor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import bridgematch as bm
from bridgematch.runtime import randomness
from bridgematch.training import execution, network_module

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")

POINTS = [torch.tensor(bm.sample_toy(name, 60)) for name in ("normal", "moons")]
IMAGES = [draw_bars(16, seed, bool(seed), side=8) for seed in (0, 1)]
LABELS = np.arange(60) % 2
SMALL = {"batch_size": 4, "width": 8, "depth": 1, "steps": 12}
ITERATIVE = {"iterations": 1, "pairs": 8, "solver_steps": 2, "guard": False}
CASES = {
    "icfm_soap": (POINTS, "icfm", {"condition": (LABELS, LABELS), "clip": 1.0, "batch_size": 64}),
    "sf2m_adamw": (POINTS, "sf2m", {"precondition": False, "blocks": 1, "weight_decay": 0.1}),
    "meanflow": (POINTS, "meanflow", {"precondition": False, "time_sampler": "logit_normal"}),
    "dsbm_imf_dit": (IMAGES, "dsbm_imf", ITERATIVE | {"network": "dit", "width": 32}),
    "asbm": (IMAGES, "asbm", {"calls": 2, "augment": True, "flip": True, "backward": False}),
}


@pytest.fixture
def fit(request, tmp_path):
    data, method, settings = CASES[request.param]
    if method == "asbm":
        save_extractor(tmp_path)
        settings = settings | {"extractor": str(tmp_path), "extractor_size": 16, "pairs": 8}

    def fit_weights(**changes):
        keywords = SMALL | {"check": False, "device": "cpu"} | settings | changes
        bridge = bm.fit(*data, method, **keywords)
        return bridge.state()[1]

    return fit_weights


every_case = pytest.mark.parametrize("fit", CASES, indirect=True)


@pytest.mark.slow
@every_case
def test_each_part_compiles_into_one_graph_per_direction(fit, monkeypatch):
    graph_counts, compile_function = {}, torch.compile

    def compile_whole(function, **options):
        def count_graph(graph, inputs):
            graph_counts[function.__name__] = graph_counts.get(function.__name__, 0) + 1
            has_backward = function.__name__ == "compute_loss"
            return torch._dynamo.lookup_backend("aot_eager" if has_backward else "eager")(
                graph, inputs
            )

        return compile_function(function, fullgraph=True, backend=count_graph, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)  # the sampler's networks
    compiled = fit(compile=True)
    direction_count = 1 + any("networks.1.blocks" in name for name in compiled)
    assert graph_counts.keys() == {"compute_loss", "update_groups", "_interpolate_weights"}
    assert max(graph_counts.values()) <= direction_count


@pytest.mark.parametrize("fit", ["sf2m_adamw"], indirect=True)
def test_compiled_step_equals_the_eager_step(fit, monkeypatch):
    """With AdamW, since SOAP's eigenvectors amplify the differences in rounding."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)
    torch.testing.assert_close(fit(compile=True), fit(), atol=5e-3, rtol=0)


class RecordedGraph(TorchDispatchMode):
    """Replays operators with their recorded Python arguments and tensors, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.call_count, self.operations = 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a host read"
        result = operator(*args, **(kwargs or {}))
        # Aliases, since a later in-place operator may change a tensor's shape
        self.operations.append(
            (operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
        )
        return result

    def run(self, function):
        self.call_count += 1
        if self.call_count <= execution.WARMUP_CALLS:
            return function()
        if not self.operations:
            with self:
                self.result = function()
            return self.result
        with torch.no_grad():
            for operator, args, kwargs, recorded in self.operations:
                if operator.is_view or torch.Tag.inplace_view in operator.tags:
                    continue
                outputs = tree_leaves(operator(*args, **kwargs))
                for buffer, output in zip(tree_leaves(recorded), outputs, strict=True):
                    if isinstance(buffer, torch.Tensor) and isinstance(output, torch.Tensor):
                        buffer.copy_(output)
        return self.result


@every_case
def test_replayed_step_equals_the_eager_step(fit, monkeypatch):
    validated = {"validation": 0.25, "steps_per_execution": 2, "trainer": {"max_epochs": 2}}
    graphs = []

    def create_graph():
        graphs.append(RecordedGraph())
        return graphs[-1]

    for module in (execution, network_module):
        monkeypatch.setattr(module, "CudaGraph", create_graph)
    monkeypatch.setattr(network_module, "GRAPH_DEVICE_TYPE", "cpu")
    replayed = fit(cuda_graphs=True, **validated)
    monkeypatch.setattr(execution, "WARMUP_CALLS", math.inf)  # The same step, never recorded
    torch.testing.assert_close(replayed, fit(cuda_graphs=True, **validated))
    assert sum(bool(graph.operations) for graph in graphs) >= 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs CUDA.")
@every_case
def test_cuda_graphs_equal_the_eager_step(fit, monkeypatch):
    replayed = fit(device="cuda", cuda_graphs=True)
    monkeypatch.setattr(execution, "WARMUP_CALLS", math.inf)
    eager = fit(device="cuda", cuda_graphs=True)
    torch.testing.assert_close(replayed, eager, atol=1e-2, rtol=0)


@pytest.mark.parametrize("fit", ["dsbm_imf_dit", "asbm"], indirect=True)
def test_image_step_has_no_host_synchronisation(fit, monkeypatch):
    counts = []

    class CountSynchronisations(Callback):
        def on_train_batch_start(self, *_):
            counts.append(device.synchronisation_count)

    monkeypatch.setattr(randomness, "Generator", Generator)
    with MockDevice() as device:
        fit(trainer={"strategy": SingleDeviceStrategy(DEVICE)}, callbacks=CountSynchronisations())
    assert counts[1] == counts[SMALL["steps"] - 1]


def test_fused_steps_unscale_before_clipping():
    def fit_weights(steps_per_execution):
        scaler = torch.amp.GradScaler("cpu")
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        settings = {"clip": 0.01, "optimiser": partial(torch.optim.SGD, lr=1.0)}
        settings |= {"trainer": {"plugins": [plugin]}, "steps_per_execution": steps_per_execution}
        return bm.fit(*POINTS, "icfm", **SMALL, **settings, device="cpu", check=False).state()[1]

    torch.testing.assert_close(fit_weights(4), fit_weights(1))
