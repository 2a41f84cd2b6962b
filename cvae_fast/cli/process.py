"""Settings for the whole process, which a command may choose and a library call may not."""

import atexit
import ctypes
import gc
import sys


def tune_process() -> None:
    # Importing torch makes a million objects and no garbage, and the collector would walk them many times,
    # and again at exit.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)
    # glibc otherwise hands each step's activations back to the system, and faulting them in again takes
    # a third of the next step.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # whose bindings would report their objects as leaks
        gc.freeze()
