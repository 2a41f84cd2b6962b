"""The authors' network, against their own outputs."""

import copy
import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from cvae_fast import _cpu, ops, original
from cvae_fast.ops import wide
from cvae_fast.original import flow, pendulum
from tests.samples import command


@pytest.fixture(scope="module")
def weights(outside_data):
    """Their whole state dict. The weights that nothing reads are views of one number."""
    state = {}
    for key, entry in json.loads((outside_data / "original" / "state_dict.json").read_text()).items():
        shape = entry["shape"]
        state[key] = torch.zeros(()).expand(shape)
        if entry["trained"]:
            drawn = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape) * np.sqrt(3 / shape[-1])
            state[key] = torch.from_numpy(drawn).float()
    return state


def assert_near(found, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected, dtype=torch.float32)
    assert (torch.as_tensor(found) - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("scene", ["pendulum", "flow"])
def test_their_outputs_gradients_and_adam_steps(outside_data, weights, scene):
    theirs, model = np.load(outside_data / "original" / f"{scene}.npz"), original.CausalVAE(scene=scene)
    model.load_state_dict(weights | {"dag.A": torch.tensor(theirs["A"])})
    assert sum(x.numel() for x in model.parameters()) < 187e6
    assert all(weights[key].shape == x.shape for key, x in model.state_dict().items())
    x, label = torch.tensor(theirs["images"]).permute(0, 3, 1, 2) / 255, torch.tensor(theirs["labels"]).float()
    nelbo, kl, rec, logits, z = model.negative_elbo_bound(x, label, lambdav=0)
    h = ops.acyclicity(model.dag.A)
    for key, found in {"nelbo": nelbo, "kl": kl, "rec": rec, "h": h, "z": z, "logits": logits[:, :, ::8, ::8]}.items():
        assert_near(found, theirs[key])
    keys = [key for key in theirs if key.startswith("grad/")]
    grads = torch.autograd.grad(nelbo + 3 * h + h * h / 2, [model.get_parameter(key[5:]) for key in keys])
    for key, grad in zip(keys, grads, strict=True):
        assert_near(grad, theirs[key])
    for i in range(4):
        assert_near(model.negative_elbo_bound(x, label, mask=i, adj=1.5, lambdav=0)[4], theirs[f"z_mask{i}"])
    trainer = original.Trainer(model, lr=1e-4, lambdav=0)
    assert [trainer.step(x, label).item() for _ in range(5)] == pytest.approx(theirs["loss_per_step"], rel=1e-3)


def test_their_checkpoint_on_the_command_line(weights, tmp_path, capsys):
    torch.save(weights, tmp_path / "model-00070.pt")
    Image.new("RGBA", (96, 96), "white").save(tmp_path / "a.png")
    arguments = tmp_path / "a.png", "--scene", "flow", "--set", "hole=9", "--out", tmp_path / "out.png"
    assert command("intervene", tmp_path / "model-00070.pt", *arguments) is None
    assert capsys.readouterr().out.split()[-1] == "9"
    (tmp_path / "model-00070.pt").write_bytes(b"not a checkpoint")
    assert "is not one of the authors' checkpoints" in command("intervene", tmp_path / "model-00070.pt", *arguments)


def test_each_scene_has_its_module_and_scale_can_be_changed():
    def kl(kind, **keywords):
        torch.manual_seed(0)
        model = kind(name="vae", z_dim=16, image_shape=(4, 2, 2), **keywords)
        return model, lambda: model.negative_elbo_bound(torch.ones(2, 4, 2, 2), torch.tensor([[20.0, 2, 60, 10]] * 2))[
            1
        ]

    (model, found), (theirs, right) = kl(pendulum.CausalVAE), kl(flow.CausalVAE)
    assert found() > 10 * right() == 10 * kl(original.CausalVAE, scene="flow")[1]()
    model.scale = theirs.scale.copy()
    assert found() == right() == kl(original.CausalVAE, label_scale=theirs.scale)[1]()
    model.scale[0][0] = 0
    assert found() != right()
    with pytest.warns(FutureWarning, match="cvae_fast.original.flow"):
        kl(original.CausalVAE)


def test_their_way_of_reading_latents_and_decoding():
    model, x, label = small_problem()
    mean, variance = model.enc.encode(x)
    z, _ = model.dag.calculate_dag(eps := mean.reshape(9, 6, 3), variance)
    mixed = model.mask_z.mix(model.dag.mask_z(z)).reshape(9, 6, 3) + model.attn.attention(z, eps)[0]
    found = model.dec.decode_sep(mixed.reshape(9, 18), label)[0].view(9, model.channel, 5, 7), mixed
    torch.testing.assert_close(found, model.negative_elbo_bound(x, label, lambdav=0)[3:])


def small_problem():
    torch.manual_seed(0)
    model = original.CausalVAE(z_dim=18, z1_dim=6, z2_dim=3, image_shape=(1, 5, 7))
    return model, torch.rand(9, 1, 5, 7), torch.randn(9, 6)


def test_our_adam_is_torchs_also_over_accumulated_gradients():
    ours, x, label = small_problem()
    plain = copy.deepcopy(ours)
    for model, optimiser in ((ours, original.Adam(ours)), (plain, torch.optim.Adam(plain.parameters()))):
        for _ in range(3):
            optimiser.zero_grad()
            for rows in (slice(4), slice(4, None)):
                model.negative_elbo_bound(x[rows], label[rows], lambdav=0)[0].backward()
            optimiser.step()
    assert ours.dec.net5[6].weight.grad is None
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (found - expected).abs().mean() < 1e-5


def test_gradients_return_once_the_trainer_is_gone():
    model, x, label = small_problem()
    original.Trainer(model).step(x, label)
    model.negative_elbo_bound(x, label)[0].backward()
    assert model.enc.net[0].weight.grad.any()


def test_bf16_converges_as_float32_does():
    losses = {}
    for precision in ("float32", "bf16"):
        model, x, label = small_problem()
        trainer = original.Trainer(model, lambdav=0, precision=precision)
        losses[precision] = [trainer.step(x, label).item() for _ in range(150)]
    assert losses["bf16"][-1] < losses["bf16"][0] / 2
    assert (losses["bf16"] != losses["float32"]) == wide.CPU_HAS_BFLOAT16
    assert losses["bf16"][-1] == pytest.approx(losses["float32"][-1], rel=0.05)


@pytest.mark.parametrize("isa", [name for name, _ in _cpu.instruction_sets()])
@pytest.mark.parametrize(("rows", "columns", "batch"), [(1, 1, 1), (101, 2100, 70), (50, 33, 0)])
def test_the_wide_kernels(monkeypatch, isa, rows, columns, batch):
    monkeypatch.setenv("CVAE_FAST_ISA", isa)
    torch.manual_seed(0)
    weights, mean, square = torch.randn(rows, columns), torch.randn(rows, columns), torch.rand(rows, columns)
    inputs, grads, out = torch.randn(batch, columns), torch.randn(rows, batch), torch.ones(rows, batch)
    wide.add_forward(weights, inputs.T.contiguous(), out, torch.float32)
    found, expected = (
        [out, wide.input_gradient(weights, grads, torch.float32)],
        [1 + weights @ inputs.T, grads.T @ weights],
    )
    state, step = (
        [x.clone() for x in (weights, mean, square)],
        wide.AdamStep.at(torch.tensor(3.0), 0.1, (0.9, 0.99), 1e-3),
    )
    wide.adam(weights, mean, square, grads, inputs, step, torch.float32)
    step.apply(*state, grads @ inputs)
    torch.testing.assert_close([*found, weights, mean, square], expected + state, rtol=1e-4, atol=1e-3)


def test_their_recipe_as_a_method(bars_folder, tmp_path):
    assert command("train", bars_folder, "--method", "original", "--steps", 150, "--out", tmp_path / "run") is None
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["mic"] > 50
    assert command("evaluate", tmp_path / "run") is None
    assert cf.load(tmp_path / "run").sample(2, {"cause": 5}).images.shape == (2, 1, 24, 16)
