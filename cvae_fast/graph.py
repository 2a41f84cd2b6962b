"""Printing, exporting and comparing causal graphs."""

from cvae_fast.causal.graph import describe, export, from_records, structural_hamming_distance, to_csv, to_dot, to_json

__all__ = ["describe", "export", "from_records", "structural_hamming_distance", "to_csv", "to_dot", "to_json"]
