"""Render the self-contained `report.html`."""

import base64
import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_fanl.graph.traversal import find_layers
from keras_fanl.layers import FANL
from keras_fanl.report.charts import (
    accuracy_against_coverage,
    confusion_matrix,
    reliability_diagram,
    roc_curves,
)
from keras_fanl.report.galleries import CardFactory, select_examples
from keras_fanl.report.image_plots import membership_functions, plot_explanations
from keras_fanl.report.summary import summarize_results
from keras_fanl.report.tables import MAIN_SCORES, build_tables, get_subgroup_title
from keras_fanl.runs.audit import SplitAudit
from keras_fanl.runs.holdout import HeldOutSet
from keras_fanl.runs.run import Run
from keras_fanl_runtime.calibration import Outputs

type Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]  # Each score's values and error mask
ATTENTION_EXAMPLE_COUNT = 2  # Of each kind


def render_report(
    run: Run,
    results: dict[str, Any],
    held_out: HeldOutSet,
    outputs: Outputs,
    scores: Curves,
    audits: Sequence[SplitAudit],
) -> str:
    """Render an evaluation as HTML with embedded figures and no scripts.

    Args:
        run: The evaluated run.
        results: The content of `evaluation.json`.
        held_out: The evaluated images.
        outputs: The result of `run.predict` for those images.
        scores: Each method's uncertainty and error mask for those images, if the run has a head.
        audits: The result of `audit_samples`.

    Returns:
        The HTML document.
    """
    factory = CardFactory(run, [audit.samples for audit in audits])
    examples = select_examples(outputs, held_out.labels)
    # One call computes the heatmaps of all examples.
    indices = np.concatenate(list(examples.values()))
    cards = iter(factory.make_prediction_cards(held_out, outputs, indices))
    figures = _plot_results(run, results, held_out.labels, outputs["probabilities"], scores)
    if find_layers(run.network, FANL):
        figures |= _plot_internals(run, held_out, examples, factory)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        name=run.path.resolve().name,
        record=run.record,
        results=results,
        is_multi_label=run.task.is_multi_label,
        summary=summarize_results(results),
        tables=build_tables(results),
        get_subgroup_title=get_subgroup_title,
        figures={name: _encode_data_url(figure) for name, figure in figures.items()},
        examples={name: list(itertools.islice(cards, len(x))) for name, x in examples.items()},
        label_errors={x.samples.split: factory.make_label_error_cards(x) for x in audits},
        outliers={x.samples.split: factory.make_outlier_cards(x) for x in audits},
    )


def _plot_results(
    run: Run, results: dict[str, Any], labels: np.ndarray, probabilities: np.ndarray, scores: Curves
) -> dict[str, Figure]:
    figures = {"reliability": reliability_diagram(labels, probabilities)}
    if np.isfinite(results["metrics"]["auc"]):  # Otherwise no class has a curve.
        figures["roc"] = roc_curves(labels, probabilities, run.class_names)
    if "confusion_matrix" in results["metrics"]:
        matrix = results["metrics"]["confusion_matrix"]
        figures["confusion"] = confusion_matrix(matrix, run.class_names)
    if scores:
        figures["coverage"] = accuracy_against_coverage({"": scores["verdict"]})
        figures["baselines"] = accuracy_against_coverage(
            {name: scores[name] for name in (*MAIN_SCORES, "random") if name in scores}
        )
    return figures


def _plot_internals(
    run: Run, held_out: HeldOutSet, examples: dict[str, np.ndarray], factory: CardFactory
) -> dict[str, Figure]:
    captions = {
        index: caption
        for kind, caption in (("correct", "correct"), ("errors", "error"))
        for index in examples[kind][:ATTENTION_EXAMPLE_COUNT]
    }
    images = held_out.images[list(captions)]
    names = [factory.shorten_name(held_out.names[index]) for index in captions]
    all_examples = held_out.images[np.concatenate(list(examples.values()))]
    return {
        "attention": plot_explanations(run, images, names, list(captions.values())),
        "membership": membership_functions(run, all_examples),
    }


def _encode_data_url(figure: Figure) -> str:
    """Encode `figure` as SVG with text elements, so that the browser's fonts render any script."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
