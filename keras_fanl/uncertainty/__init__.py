"""Fit the uncertainty head and compute the baseline uncertainty scores."""
