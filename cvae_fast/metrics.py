"""Scores of vectors and pictures."""

from cvae_fast.scoring.disentanglement import dci, mcc
from cvae_fast.scoring.metrics import error_ratio, f1, frechet_distance, mic_tic, psnr

__all__ = ["dci", "error_ratio", "f1", "frechet_distance", "mcc", "mic_tic", "psnr"]
