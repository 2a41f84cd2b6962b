"""The encoder, the decoder and the denoiser, in standard PyTorch: one family for all pictures."""
