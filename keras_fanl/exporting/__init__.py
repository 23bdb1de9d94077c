"""Convert a Keras model to ONNX, SavedModel or LiteRT, in a process that runs TensorFlow."""
