"""Concepts, their graph and their structural causal model: tables only, no images."""
