"""Train on a directory of images, calibrate referral, and serve the model with ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import keras_fanl

# Create a sample dataset with one subdirectory per class.
images, labels = keras_fanl.datasets.load("digits").split("train")
for index, (image, label) in enumerate(zip(images, labels, strict=True)):
    class_directory = Path(f"scans/digit {label}")
    class_directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image[..., 0]).save(class_directory / f"{index}.png")

run = keras_fanl.train("scans", "runs/scans", epochs=5, modality="generic")
run = keras_fanl.calibrate(run, target=keras_fanl.Target("refer", 0.2))
with open("predictions.csv", "w", newline="", encoding="utf-8") as file:
    print(keras_fanl.predict_files(run, ["scans/digit 3"], file))

# Serving requires only NumPy and ONNX Runtime.
session = onnxruntime.InferenceSession(keras_fanl.export(run, "onnx"))
class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
logits, refer = session.run(["logits", "refer"], {"images": images[-1:].astype(np.float32)})
print(class_names[logits.argmax()], "(refer)" if refer[0] else "(accept)")
