"""Inspect, clone and run any Keras model."""
