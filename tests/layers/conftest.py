from functools import partial

import pytest

from keras_fanl.layers import FANL
from keras_fanl.layers.registry import ATTENTION_LAYERS

LAYER_FACTORIES = {
    **{name: spec.layer_class for name, spec in ATTENTION_LAYERS.items()},
    "fanl-normalized": partial(FANL, normalize=True),
}


@pytest.fixture(params=LAYER_FACTORIES)
def make_layer(request):
    """The constructor of each registered attention layer, and of the normalised FANL."""
    return LAYER_FACTORIES[request.param]
