"""Graph learning beside its rivals."""
