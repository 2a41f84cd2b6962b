"""Scores of vectors and pictures."""

from cvae_fast.scoring.metrics import error_ratio, mic_tic, psnr

__all__ = ["error_ratio", "mic_tic", "psnr"]
