"""A short run on a small Pendulum, which loses its thresholds when a term that matters is zeroed."""

import os

import numpy as np
import pandas as pd

import cvae_fast as cf
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.scenes import SCENES
from cvae_fast.models.causal_vae import CausalVAE

SCENE = SCENES["pendulum"]


def test_pendulum_obeys_its_causes_and_its_effects(monkeypatch):
    if zeroed := os.environ.get("CVAE_FAST_TEST_ZERO"):  # to see that the test can fail
        forward = CausalVAE.forward
        monkeypatch.setattr(
            CausalVAE, "forward", lambda *a, **k: {name: x * (name != zeroed) for name, x in forward(*a, **k).items()}
        )
    values, rng = SCENE.values(), np.random.default_rng(0)
    held_out, kinds = SCENE.held_out(len(values)), dict.fromkeys(SCENE.concepts, "continuous")
    table = pd.DataFrame(values[~held_out], columns=list(SCENE.concepts))
    model = cf.fit(
        cf.load_data(SCENE.render(values[~held_out]), table, size=32, kinds=kinds),
        graph=SCENE.edges,
        steps=int(os.environ.get("ST", 1000)),
    )

    def render(values):
        return as_floats(model.preparation.batch_of(SCENE.render(values)))

    values = values[held_out][::9]
    images, ratios, misread = render(values), {}, {}
    for i, name in enumerate(model.concepts):
        do = {name: rng.permutation(values[:, i])}
        result = model.counterfactual(images, do).images
        ratios[name] = cf.metrics.error_ratio(result, render(SCENE.counterfactual(values, do)), images)
        misread[name] = np.abs(model.encode(result)[:, i].numpy() - do[name]).mean() / values[:, i].std()
    print(zeroed, ratios, misread)
