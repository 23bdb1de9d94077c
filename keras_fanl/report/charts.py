"""Charts of classification results, from arrays to Matplotlib figures."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn import metrics

from keras_fanl.metrics.classification import (
    compute_reliability_bins,
    flatten_predictions,
    iter_binary_problems,
)
from keras_fanl.metrics.selective import compute_coverage_curve

MAX_LABELED_CLASSES = 20  # Charts with more classes omit class names and counts.


def format_label(text: str, width: int = 22, max_lines: int = 2) -> str:
    """Wrap `text`, and escape it so that Matplotlib does not parse it as mathtext."""
    return textwrap.fill(text, width, max_lines=max_lines, placeholder="…").replace("$", r"\$")


def confusion_matrix(matrix: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Plot a confusion matrix, with each cell shaded by its fraction of the row.

    Args:
        matrix: Counts of shape (classes, classes), with one row for each true class.
        class_names: One name for each class.

    Returns:
        The figure.
    """
    matrix = np.asarray(matrix)
    figure, axes = _create_chart("Predicted class", "True class", height=5.2)
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.grid(False)
    if len(class_names) <= MAX_LABELED_CLASSES:
        font_size, ticks = 0.9 * min(80 / len(class_names), 9), range(len(class_names))
        tick_labels = [format_label(name, 18) for name in class_names]
        axes.set_xticks(ticks, tick_labels, rotation=90, fontsize=font_size)
        axes.set_yticks(ticks, tick_labels, fontsize=font_size)
        for row, column in zip(*np.nonzero(matrix), strict=True):
            color = "white" if fractions[row, column] > 0.5 else "black"
            count = str(matrix[row, column])
            axes.text(column, row, count, ha="center", va="center", color=color, size=font_size)
    return figure


def accuracy_against_coverage(scores: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Plot selective accuracy against coverage, from 5% to 100%.

    Args:
        scores: For each method's name, its uncertainty scores and a boolean error mask, both of
            shape (N,). The first method is drawn with a thicker line. An empty name has no
            legend entry.

    Returns:
        The figure.
    """
    figure, axes = _create_chart("Coverage (lowest uncertainty first)", "Selective accuracy")
    for index, (name, (values, is_error)) in enumerate(scores.items()):
        accuracy, count = compute_coverage_curve(values, is_error), len(is_error)
        ranks = np.linspace(count // 20, count - 1, 200).astype(int)
        label, line_width = format_label(name, 40), 2.5 if index == 0 else 1.2
        axes.plot((ranks + 1) / count, accuracy[ranks], label=label, linewidth=line_width)
    if any(scores):
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.45, -0.17), ncols=3)
    _set_percent_ticks(axes)
    return figure


def reliability_diagram(labels: np.ndarray, probabilities: np.ndarray) -> Figure:
    """Plot accuracy against confidence. A marker's area increases with its bin's sample count.

    Args:
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
            Missing multi-label entries are excluded.
        probabilities: Shape (N, classes).

    Returns:
        The figure.
    """
    labels, probabilities, predicted = flatten_predictions(labels, probabilities)
    bins = compute_reliability_bins(probabilities.max(axis=1), predicted == labels)
    figure, axes = _create_chart("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    axes.plot(bins["confidence"], bins["accuracy"], linewidth=1)
    axes.scatter(bins["confidence"], bins["accuracy"], 8 + 400 * bins["count"] / len(labels))
    _set_percent_ticks(axes)
    return figure


def roc_curves(labels: np.ndarray, probabilities: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Plot the one-vs-rest ROC curve of each class that has positive and negative samples.

    Args:
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
            Missing multi-label entries are excluded.
        probabilities: Shape (N, classes).
        class_names: One name for each class.

    Returns:
        The figure.
    """
    figure, axes = _create_chart("1 − specificity", "Sensitivity")
    legend: list[str] = []
    for name, problem in zip(class_names, iter_binary_problems(labels, probabilities), strict=True):
        actual, scores = problem.actual[problem.is_labeled], problem.scores[problem.is_labeled]
        if 0 < actual.sum() < len(actual):
            x, y, _ = metrics.roc_curve(actual, scores)
            axes.plot(x, y, linewidth=1.2, linestyle="-" if len(legend) < 10 else "--")
            legend.append(f"{format_label(name, 32, 1)} ({metrics.auc(x, y):.3f})")
    if 0 < len(legend) <= MAX_LABELED_CLASSES:
        axes.legend(axes.lines, legend, fontsize=7.5, loc="lower right", title="AUC")
    _set_percent_ticks(axes)
    return figure


def differences(intervals: Mapping[str, Sequence[float]], reference: str) -> Figure:
    """Plot accuracy differences from a reference model, with confidence intervals.

    Args:
        intervals: For each model's name, `(difference, low, high)` in percentage points.
        reference: The name of the reference model.

    Returns:
        The figure.
    """
    x_label = f"Accuracy difference from {format_label(reference)} (points, 95% interval)"
    figure, axes = _create_chart(x_label, "", height=0.9 + 0.26 * len(intervals))
    estimate, low, high = np.reshape(list(intervals.values()), (-1, 3)).T
    rows = range(len(estimate))
    axes.axvline(0, color="grey", linestyle="--", linewidth=1)
    axes.errorbar(estimate, rows, xerr=(estimate - low, high - estimate), fmt="o", capsize=3)
    axes.set_yticks(rows, map(format_label, intervals))
    axes.set_ylim(len(estimate) - 0.4, -0.6)
    return figure


def _create_chart(x_label: str, y_label: str, height: float = 4.4) -> tuple[Figure, Axes]:
    figure = Figure((5.2, height), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _set_percent_ticks(axes: Axes) -> None:
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
