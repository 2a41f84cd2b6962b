"""Scenes and judges for the models' benchmarks."""
