import pytest
from numpy.testing import assert_allclose

from keras_fanl.layers import FANL
from tests.helpers import BACKEND, draw_normal, to_numpy, to_tensor

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.skipif(BACKEND != "torch", reason="torch.compile needs the torch backend"),
]


def test_guided_layer_compiles_to_one_graph():
    import torch

    layer = FANL(normalize=True)
    x, guide = to_tensor(draw_normal(4, 16, 40, 8)), to_tensor(draw_normal(4, 12, 80, 3))
    arguments = {"guide": guide, "training": True, "return_details": True}
    _, expected = layer(x, **arguments)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    outputs, details = compiled(x.requires_grad_(), **arguments)
    for name in "membership", "guide_attention":  # Dropout does not affect these.
        assert_allclose(to_numpy(details[name]), to_numpy(expected[name]), atol=1e-5)
    outputs.sum().backward()
    assert x.grad.isfinite().all()
