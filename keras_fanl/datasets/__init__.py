"""Load labelled data from directories, manifests, arrays and MedMNIST."""

from keras_fanl.datasets.arrays import from_arrays
from keras_fanl.datasets.dataset import Dataset, Reading, Split
from keras_fanl.datasets.sources import from_medmnist, inspect, load

__all__ = ["Dataset", "Reading", "Split", "from_arrays", "from_medmnist", "inspect", "load"]
