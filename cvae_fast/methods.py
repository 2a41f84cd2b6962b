"""The models that `fit` can train and `load` can open, by name."""

from cvae_fast.concept_model import ConceptModel
from cvae_fast.model import CausalVAE
from cvae_fast.original.method import AuthorsMethod

DEFAULT = "causalvae"
METHODS: dict[str, type[ConceptModel]] = {DEFAULT: CausalVAE, "original": AuthorsMethod}
