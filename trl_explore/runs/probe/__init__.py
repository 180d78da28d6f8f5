"""Scoring an embedding by what linear classifiers can read from it."""
