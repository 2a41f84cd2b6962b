"""Everything that needs a GPU, offline and in under ten minutes."""
