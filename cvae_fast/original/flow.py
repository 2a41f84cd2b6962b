"""In place of the authors' module for Flow, `mask_vae_flow`."""

from functools import partialmethod

from cvae_fast.models.original import network


class CausalVAE(network.CausalVAE):
    __init__ = partialmethod(network.CausalVAE.__init__, scene="flow")
