"""Write docs/api.md from the docstrings, with griffe2md."""

import re
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parent.parent
LAYER_NAMES = (
    *("FANL", "SqueezeExcite", "CBAM", "ECA", "CoordinateAttention", "PlainGates"),
    *("GaussianVerdict", "Hesitation", "Verdict"),
)
PLOT_NAMES = (
    *("accuracy_against_coverage", "cases", "confusion_matrix", "differences", "gates"),
    *("heatmaps", "membership_functions", "reliability_diagram", "roc_curves"),
)
SECTIONS = {
    "Layers": [f"layers.{name}" for name in LAYER_NAMES],
    "Models": ["models.FANLCNN", "models.MatchedCNN", "models.load_authors_checkpoint"],
    "Custom models": [
        *("insert_attention", "callbacks.FANLTensorBoard", "create_run", "fit_verdict"),
        *("explain", "grad_cam"),
    ],
    "Data": [
        "datasets.load",
        "datasets.inspect",
        "datasets.from_arrays",
        "datasets.from_medmnist",
        "datasets.Reading",
    ],
    "Training": ["train", "cross_validate", "training.Config", "training.Recipe"],
    "Tuning and benchmarking": [
        *(
            "tune",
            "tuning.FANLHyperModel",
            "tuning.declare_hyperparameters",
            "benchmark",
            "benchmarking.summarize",
        ),
    ],
    "Using a run": [
        *("load", "Run", "Run.predict", "predict_files", "evaluate", "calibrate", "Target"),
        "export",
    ],
    "Prediction without Keras": [
        "keras_fanl_runtime.predictor.Predictor",
        "keras_fanl_runtime.predictor.Predictor.predict",
    ],
    "Plots": [f"report.{name}" for name in PLOT_NAMES],
}
PARSER_OPTIONS = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
RENDER_OPTIONS = {"heading_level": 3, "members": False, "inherited_members": False}
RENDER_OPTIONS |= {"summary": False, "show_bases": False}


def build_page() -> str:
    loader = griffe.GriffeLoader(
        search_paths=[ROOT], docstring_parser="google", docstring_options=PARSER_OPTIONS
    )
    loader.load("keras_fanl_runtime")
    loader.load("keras_fanl")
    parts = ["# API reference", "`python docs/build_api.py` builds this page from the docstrings."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            path = name if name.startswith("keras_fanl_runtime.") else f"keras_fanl.{name}"
            text = griffe2md.render_object_docs(
                loader.modules_collection[path], griffe2md.default_config | RENDER_OPTIONS
            )
            # Most link targets, such as built-in types, are not on this page.
            parts.append(re.sub(r"\[([^\[\]]+)\]\(#[\w.]+\)", r"\1", text).strip())
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(build_page(), encoding="utf-8")
