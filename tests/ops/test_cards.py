"""Which backends and cards are called available."""

from types import SimpleNamespace

import pytest
import torch

import cvae_fast as cf
from cvae_fast.ops import backends
from cvae_fast.train import devices
from cvae_fast.train.devices import best_device
from tests.emulation import pretend_cpu_is_gpu

CPU = torch.device("cpu")


def test_a_card_that_torch_has_no_kernels_for_is_not_used(monkeypatch):
    pretend_cpu_is_gpu(monkeypatch, capability=70)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert all(backends.report()[name].startswith("unavailable") for name in ("triton", "cuda"))
    with pytest.warns(UserWarning, match="using the CPU, since .* needs compute capability 7.5, and the card has 7.0"):
        assert best_device() == "cpu"
    with pytest.raises(cf.InputError, match="cuda:0 cannot be used"):
        devices.choose_device("cuda")


def test_auto_takes_the_reference_where_triton_cannot_run(monkeypatch):
    pytest.importorskip("triton")
    for capability, compiler, runs in ((75, True, True), (70, True, False), (90, False, False)):
        pretend_cpu_is_gpu(monkeypatch, capability=capability)
        monkeypatch.setattr(backends, "_HAS_COMPILER", compiler)
        assert backends.uses_reference("auto", CPU, torch.float32) != runs
        assert (backends.obstacle("triton") is None) == runs


def test_a_driver_that_is_too_old_for_the_cuda_module(monkeypatch):
    def check_device(index):
        raise RuntimeError("cvae-fast: CUDA could not select the device: driver version is insufficient")

    pretend_cpu_is_gpu(monkeypatch)
    monkeypatch.setattr(backends, "_cuda", SimpleNamespace(check_device=check_device))
    assert backends.report()["cuda"].endswith("driver version is insufficient")
