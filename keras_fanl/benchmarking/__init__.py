"""Compare attention layers over several seeds under identical training conditions."""

from keras_fanl.benchmarking.runner import benchmark
from keras_fanl.benchmarking.summary import summarize
from keras_fanl.benchmarking.variants import STUDIES, VARIANTS

__all__ = ["STUDIES", "VARIANTS", "benchmark", "summarize"]
