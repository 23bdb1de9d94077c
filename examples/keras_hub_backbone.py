"""
Title: FANL in a KerasHub backbone
Description: Insert FANL into a frozen backbone, and train only the new layers and a linear head.

Usage: python keras_hub_backbone.py [PRESET]
"""

import sys

import keras
import keras_hub
import numpy as np
from keras import layers

import keras_fanl

"""
## Load a backbone

Pass a DINOv2 preset, such as `hf://facebook/dinov2-small`, for pretrained weights. Without one,
this example uses a small random DINOv2 and downloads nothing.
"""

IMAGE_SHAPE = (56, 56, 3)
if len(sys.argv) > 1:
    backbone = keras_hub.models.Backbone.from_preset(sys.argv[1], image_shape=IMAGE_SHAPE)
else:
    backbone = keras_hub.models.DINOV2Backbone(
        patch_size=14,
        num_layers=1,
        hidden_dim=64,
        num_heads=2,
        intermediate_dim=64,
        image_shape=IMAGE_SHAPE,
        position_embedding_shape=IMAGE_SHAPE[:2],
    )

"""
## Insert FANL

The copy keeps the backbone's weights and their frozen state, and starts with the same outputs.
FANL sees the patch tokens as a 4×4 grid, and the class token bypasses it.
"""

backbone.trainable = False
fanl_backbone = keras_fanl.insert_attention(backbone)

batch = {"images": keras.random.normal((2, *IMAGE_SHAPE))}
difference = keras.ops.max(keras.ops.abs(fanl_backbone(batch) - backbone(batch)))
print("Maximum output difference before training:", float(difference))

"""
## Train a classifier on the class token
"""

inputs = keras.Input((8, 8, 1))
x = layers.Resizing(*IMAGE_SHAPE[:2])(layers.Rescaling(1 / 127.5, offset=-1)(inputs))
tokens = fanl_backbone({"images": layers.Concatenate()([x, x, x])})
model = keras.Model(inputs, layers.Dense(10)(tokens[:, 0]))

train, val, _ = keras_fanl.datasets.load("digits").splits.values()
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.01), loss)
losses = model.fit(*train, epochs=3, verbose=0).history["loss"]
print("Loss per epoch:", np.round(losses, 2))

"""
## Save, reload and inspect

Loading requires `import keras_fanl`, which registers the layers.
"""

model.save("classifier.keras")
model = keras.saving.load_model("classifier.keras")
for name, details in keras_fanl.explain(model, val.images[:4]).items():
    print(name, details["spatial_attention"].shape)
