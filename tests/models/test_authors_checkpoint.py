import os
from argparse import Namespace
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import torch_reference
from numpy.testing import assert_allclose

import keras_fanl
from keras_fanl import InputError
from keras_fanl.graph.runner import run_model
from keras_fanl.models import authors_checkpoint, load_authors_checkpoint
from keras_fanl.models.torchscript import read_state_dict
from tests.helpers import draw_normal, to_numpy, to_tensor

PATHMNIST = Path.home() / ".medmnist/pathmnist.npz"
REFERENCE = os.environ.get("FANL_REFERENCE")


@pytest.fixture(scope="module")
def reference():
    """The authors' weights and outputs, and PathMNIST's test split scaled to [−1, 1]."""
    if not (REFERENCE and PATHMNIST.exists()):
        pytest.skip("requires FANL_REFERENCE and PathMNIST")
    with np.load(PATHMNIST) as arrays:
        return Namespace(
            weights_path=Path(REFERENCE, "authors_state_dict.npz"),
            expected=dict(np.load(Path(REFERENCE, "expected.npz"))),
            images=arrays["test_images"].astype("float32") / 127.5 - 1,
            labels=arrays["test_labels"][:, 0],
        )


@pytest.mark.every_backend
def test_loaded_state_dict_matches_pytorch_logits():
    torch.manual_seed(0)
    torch_model, images = torch_reference.FANLCNN(), draw_normal(8, 28, 28, 3)
    torch_images = torch.from_numpy(images).permute(0, 3, 1, 2)
    with torch.no_grad():
        for _ in range(30):  # Updates the BatchNorm statistics.
            torch_model(torch_images)
        expected = torch_model.eval()(torch_images).numpy()
    np.savez("state.npz", **{key: value.numpy() for key, value in torch_model.state_dict().items()})
    assert_allclose(to_numpy(load_authors_checkpoint("state.npz")(images)), expected, atol=1e-4)


def test_file_with_other_hash_is_rejected_before_parsing(monkeypatch):
    monkeypatch.delattr(authors_checkpoint, "read_state_dict")
    Path("other.pt").write_bytes(b"anything")
    with pytest.raises(InputError, match=r"SHA-256.*other\.pt"):
        load_authors_checkpoint("other.pt")


def test_read_state_dict_returns_tensors_without_running_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("called",)

    matrix = torch.arange(12.0).view(3, 4)
    tensors = {"weight": matrix, "view": matrix.T[1:], "count": torch.tensor(7)}
    torch.save(Namespace(block=Namespace(**tensors), training=False, payload=Payload()), "tree.pt")
    state_dict = read_state_dict(Path("tree.pt").read_bytes())
    assert {key: value.tolist() for key, value in state_dict.items()} == {
        f"block.{name}": tensor.tolist() for name, tensor in tensors.items()
    }
    assert not Path("called").exists()


@pytest.mark.every_backend
def test_checkpoint_reproduces_published_accuracy_and_reference_values(reference):
    model = load_authors_checkpoint(reference.weights_path)
    logits = run_model(model, reference.images)
    assert abs((logits.argmax(1) == reference.labels).sum() - 6396) <= 2

    unguided_model = load_authors_checkpoint(reference.weights_path, guidance=False)
    actual = {
        "logits_guided": logits[:512],
        "logits_unguided": run_model(unguided_model, reference.images[:512]),
    }
    images = reference.images[:8]
    for name, details in keras_fanl.explain(model, images).items():
        tensors = [model.get_layer(key).output for key in (name.replace("fanl", "block"), name)]
        extractor = keras.Model(model.input, tensors)
        details["input"], details["output"] = to_numpy(extractor(to_tensor(images)))
        actual |= {f"{name}.{key}": value for key, value in details.items()}
    for key, expected in reference.expected.items():
        assert_allclose(actual[key], expected, atol=1e-4, rtol=0, err_msg=key)


def test_pytorch_reference_reproduces_reference_logits(reference):
    model = torch_reference.FANLCNN().eval()
    weights = {key: torch.tensor(value) for key, value in np.load(reference.weights_path).items()}
    model.load_state_dict(weights, strict=False)
    with torch.no_grad():
        logits = model(torch.from_numpy(reference.images[:512]).permute(0, 3, 1, 2))
    assert_allclose(logits.numpy(), reference.expected["logits_guided"], atol=1e-4)
