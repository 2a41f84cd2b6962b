"""The run folder: its format, and how it comes into being."""
