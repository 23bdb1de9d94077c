from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from keras_fanl_runtime import conversion, onnx_cache
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.spec import ClassifierSpec
from keras_fanl_runtime.tasks import Task

SPEC = ClassifierSpec(InputFormat((1,)), Task.BINARY, ["a", "b"], None, {})
RUN, MODEL = Path("run"), Path("run/model.keras")


@pytest.fixture(autouse=True)
def conversions(monkeypatch, tmp_path):
    """Convert a `model.keras` that contains a number to a graph that multiplies by it."""
    factors = []

    def convert_factor(model_path, spec, format, out):
        factors.append(factor := model_path.read_text())
        text = (
            '<ir_version: 9, opset_import: ["": 20]> g (float[N, 1] images) => (float[N, 1] y) '
            f"<float factor = {{{factor}}}> {{ y = Mul(images, factor) }}"
        )
        onnx.save(onnx.parser.parse_model(text), out)

    monkeypatch.setattr(conversion, "convert_in_subprocess", convert_factor)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "user")
    RUN.mkdir()
    MODEL.write_text("2")
    return factors


def load_factor():
    return onnx_cache.load_cached_model(RUN, SPEC).compute_outputs(np.ones((1, 1)))["y"].item()


def test_model_is_converted_once_for_each_content(conversions):
    assert [load_factor(), load_factor()] == [2, 2]
    MODEL.write_text("3")
    assert [load_factor(), load_factor()] == [3, 3]
    assert conversions == ["2", "3"]
    assert not Path("user").exists()


def test_damaged_cache_file_is_rebuilt(conversions):
    load_factor()
    next(RUN.glob("cache/*.onnx")).write_bytes(b"truncated")
    assert [load_factor(), load_factor()] == [2, 2]
    assert len(conversions) == 2


def test_unwritable_run_uses_the_user_cache(conversions):
    (RUN / "cache").touch()  # Permissions would not stop a superuser.
    assert [load_factor(), load_factor()] == [2, 2]
    assert len(conversions) == len(list(Path("user").iterdir())) == 1


def test_pretrained_directory_is_never_written(monkeypatch):
    monkeypatch.setattr(onnx_cache, "PRETRAINED_DIRECTORY", Path())
    assert load_factor() == 2
    assert list(RUN.iterdir()) == [MODEL]


def test_model_loads_without_any_writable_cache(caplog):
    (RUN / "cache").touch()
    Path("user").touch()
    assert load_factor() == 2
    assert "No cache directory is writable" in caplog.text


def test_concurrent_first_uses_leave_one_file():
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda _: load_factor(), range(4))) == [2] * 4
    assert len(list((RUN / "cache").iterdir())) == 1


def test_model_that_changes_during_its_conversion_is_not_cached(monkeypatch):
    monkeypatch.setattr(conversion, "convert_in_subprocess", lambda *_: MODEL.write_text("3"))
    with pytest.raises(InputError, match="replaced"):
        load_factor()
    assert list(RUN.iterdir()) == [MODEL]
