"""The encoders and decoders, in standard PyTorch: one pair for scenes, and one for natural pictures."""

from cvae_fast.nets.decoder import Decoder, ModuleDecoder
from cvae_fast.nets.encoder import Encoder, Features, ModuleEncoder, SceneFeatures
from cvae_fast.nets.natural import NaturalDecoder, NaturalEncoder
from cvae_fast.nets.patches import GatedPatchDecoder, PatchDecoder, PatchGrid

__all__ = [
    "Decoder",
    "Encoder",
    "Features",
    "GatedPatchDecoder",
    "ModuleDecoder",
    "ModuleEncoder",
    "NaturalDecoder",
    "NaturalEncoder",
    "PatchDecoder",
    "PatchGrid",
    "SceneFeatures",
]
