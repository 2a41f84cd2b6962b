"""The default encoder and decoder, in standard PyTorch."""

from cvae_fast.nets.decoder import Decoder, ModuleDecoder, PatchDecoder
from cvae_fast.nets.encoder import ConvEncoder

__all__ = ["ConvEncoder", "Decoder", "ModuleDecoder", "PatchDecoder"]
