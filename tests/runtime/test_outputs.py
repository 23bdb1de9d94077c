from pathlib import Path

import pytest

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.outputs import remove_output, write_output, write_output_text


def test_own_output_is_replaced_until_the_user_edits_it():
    path = Path("out/labels.csv")
    for text in "first", "second":
        write_output_text(path, text)
        assert path.read_text() == text
    path.write_text("second, corrected")
    with pytest.raises(InputError, match=r"labels\.csv exists"):
        write_output_text(path, "third")
    remove_output(path)
    assert path.read_text() == "second, corrected"


def test_own_directory_is_replaced_as_a_whole():
    for name in "first", "second":
        with write_output(Path("exported")) as temporary:
            temporary.mkdir()
            (temporary / name).write_text(name)
    assert [path.name for path in Path("exported").iterdir()] == ["second"]


def test_failed_write_keeps_the_previous_output():
    write_output_text(Path("out.csv"), "first")
    with pytest.raises(KeyboardInterrupt), write_output(Path("out.csv")):
        raise KeyboardInterrupt
    assert Path("out.csv").read_text() == "first"


def test_symbolic_link_is_never_replaced():
    write_output_text(Path("target.csv"), "first")
    Path("link.csv").symlink_to("target.csv")
    with pytest.raises(InputError, match=r"link\.csv"):
        write_output_text(Path("link.csv"), "second")
