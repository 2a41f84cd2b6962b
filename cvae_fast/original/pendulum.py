"""In place of the authors' module for Pendulum, `mask_vae_pendulum`."""

from functools import partialmethod

from cvae_fast.models.original import network


class CausalVAE(network.CausalVAE):
    __init__ = partialmethod(network.CausalVAE.__init__, scene="pendulum")
