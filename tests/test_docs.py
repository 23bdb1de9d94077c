"""Run the code blocks of the README and the docs, and check their links and generated pages."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from keras_fanl import datasets
from keras_fanl.training import Config
from keras_fanl_cli.main import main
from tests.helpers import ROOT, make_split, run_eagerly, write_image

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
API_PAGE = ROOT / "docs/api.md"


def extract_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_console_line(line):
    program, *arguments = shlex.split(line, comments=True)
    # `.ci/run` covers the commands that install the package and run its checks.
    assert program in ("keras-fanl", "python3.14", "pip", "pytest", "bash")
    assert program != "keras-fanl" or main(arguments) == 0, line


def load_manifest_block(text):
    for row in text.splitlines()[1:]:
        write_image(row.split(",")[0], make_split(1, len(row))[0][0])
    Path("block.csv").write_text(text, encoding="utf-8")
    return datasets.load("block.csv")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != API_PAGE and extract_code_blocks(page)],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("one_step_training")
def test_code_blocks_run(page):
    for seed, directory in enumerate(["scans", "new-site"]):
        for index, (image, label) in enumerate(zip(*make_split(150, seed), strict=True)):
            write_image(f"{directory}/{['benign', 'malignant'][min(label, 1)]}/{index}.png", image)
    write_image("image.png", np.full((28, 28, 3), 200, np.uint8))
    namespace = {}
    for language, code in extract_code_blocks(page):
        if language == "python":
            with run_eagerly(".fit(" not in code):
                exec(code, namespace)
        elif language == "console":
            for line in re.findall(r"^\$ (.*)", code, re.M):
                run_console_line(line)
        elif language == "toml":
            Path("block.toml").write_text(code, encoding="utf-8")
            assert Config.resolve("block.toml") != Config()
        elif language == "csv":
            assert load_manifest_block(code).class_names
        else:
            assert language == "text"


def test_api_signatures_and_examples_are_valid_python():
    text = API_PAGE.read_text(encoding="utf-8")
    signatures = re.findall(r"^### .*\n\n```python\n(.*\n)```", text, re.M)
    assert len(signatures) == text.count("\n### ")
    for _, code in extract_code_blocks(API_PAGE):
        assert ast.parse(f"def {code.strip()}: ..." if code in signatures else code).body


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["api", "results", "reproduction"])
def test_generated_page_is_current(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    expected = runpy.run_path(str(ROOT / f"docs/build_{name}.py"))["build_page"]()
    assert (ROOT / f"docs/{name}.md").read_text(encoding="utf-8") == expected
