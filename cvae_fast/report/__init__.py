"""Pictures and pages that show a model to people."""
