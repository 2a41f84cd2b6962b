"""Readers, and the built-in scenes."""
