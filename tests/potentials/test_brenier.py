"""The Brenier potential's explicit gradient, and the search for its conjugate."""

import torch

from bridgematch.potentials.brenier import BrenierMap
from bridgematch.potentials.conjugate import solve_conjugate


def test_explicit_gradient_equals_autograd():
    torch.manual_seed(0)
    brenier = BrenierMap(3, 8, 3).double()
    for tensor in (*brenier.parameters(), brenier.attenuation):
        torch.nn.init.normal_(tensor)
    u = torch.randn(5, 3).double().requires_grad_()
    expected = brenier.f(u), *torch.autograd.grad(brenier.f(u).sum(), u)
    torch.testing.assert_close(brenier.compute_f_and_gradient(u), expected)


def test_conjugate_of_cosh_is_attained_at_asinh():
    torch.manual_seed(0)
    y = 5 * torch.randn(200, 4).double()
    x = solve_conjugate(lambda x: (x.cosh().sum(1, keepdim=True), x.sinh()), y, 0 * y, 60)
    torch.testing.assert_close(x, y.asinh(), atol=1e-5, rtol=0)
