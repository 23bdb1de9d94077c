"""Build Functional models: FANL-CNN, its baselines and classifiers on pretrained backbones."""

from keras_fanl.models.authors_checkpoint import load_authors_checkpoint
from keras_fanl.models.fanl_cnn import FANLCNN, MatchedCNN

__all__ = ["FANLCNN", "MatchedCNN", "load_authors_checkpoint"]
