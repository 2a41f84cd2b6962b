"""A short run on Pendulum. It misses these thresholds if a term that matters is zeroed."""

import cvae_fast as cf


def test_pendulum_obeys_its_causes_and_its_effects():
    data = cf.load_data("pendulum")
    scores = cf.evaluate(cf.fit(data, graph=data.scene.edges, steps=800), data)
    assert scores["doubts"] == []
    for name, own in scores["concepts"].items():
        assert own["obeyed"] > 0.9
        assert own["mic"] > 98
        assert own["error_ratio"] < (0.2 if name.startswith("shadow") else 0.03)
        assert own["effectiveness"] < 0.15
