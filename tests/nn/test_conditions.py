"""Every built-in network takes vector and image conditions, and is stored with their shapes."""

import pytest
import torch

from bridgematch.nn.registry import NETWORKS, describe_network, load_weights, restore_network
from bridgematch.runtime.randomness import fork_global_rng

SHAPE = (2, 8, 8)
CONDITION_SHAPES = [(3,), (1, 8, 8), (2, 4, 4), (1, 16, 16), (5, 2)]


def build_inputs(name, condition_shape, paired):
    """Return a network with random weights, x, t and a condition."""
    with fork_global_rng(0):
        network = NETWORKS[name](SHAPE, 8, 1, paired=paired, condition_shapes=[condition_shape])
        for parameter in network.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        return network, torch.randn(2, *SHAPE), torch.rand(2), torch.randn(2, *condition_shape)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("condition_shape", CONDITION_SHAPES)
def test_output_depends_on_every_element_of_the_condition(name, condition_shape):
    network, x, t, condition = build_inputs(name, condition_shape, paired=False)
    output = network(x, t, condition.requires_grad_())
    assert output.shape == x.shape
    assert torch.autograd.grad(output.square().sum(), condition)[0].all()


@pytest.mark.parametrize("name", NETWORKS)
def test_omitted_condition_equals_zeros(name):
    network, x, t, condition = build_inputs(name, (1, 4, 4), paired=True)
    assert torch.equal(network(x, t, -x), network(x, t, (-x, 0 * condition)))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("condition_shape", CONDITION_SHAPES[:2])
def test_restored_network_gives_the_same_output(name, condition_shape):
    network, x, t, condition = build_inputs(name, condition_shape, paired=True)
    tensors = network.state_dict()
    restored = restore_network((describe_network(network), tensors), SHAPE, None)
    inputs = x, t, (-x, condition)
    torch.testing.assert_close(load_weights(restored, tensors)(*inputs), network(*inputs))
