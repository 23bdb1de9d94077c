"""Insert FANL into a `keras.applications` backbone. Usage: python backbone.py [imagenet]"""

import sys

import keras
import numpy as np

import keras_fanl

weights = sys.argv[1] if len(sys.argv) > 1 else None  # "imagenet" downloads the weights.
backbone = keras.applications.MobileNetV3Small((96, 96, 3), include_top=False, weights=weights)
fanl_backbone = keras_fanl.insert_attention(backbone)

images = np.random.default_rng(0).uniform(0, 255, (2, 96, 96, 3))
before, after = (keras.ops.convert_to_numpy(model(images)) for model in (backbone, fanl_backbone))
print("Maximum output difference before training:", np.abs(after - before).max())
print("Attention layers:", *keras_fanl.explain(fanl_backbone, images))
