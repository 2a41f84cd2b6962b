import torch
from torch import nn

from cvae_fast.models.recipe import Recipe
from cvae_fast.train.stopping import Stopping

STEPS = 1000


def pace(unseen_error, resumed_at=None):
    """Trains a model whose one weight counts its steps. Returns that weight, and each step's progress."""
    model, progress = nn.Linear(1, 1).requires_grad_(False), []
    model.bias.zero_()

    def error(images):
        return torch.tensor(unseen_error(model.bias.item()) if images.any() else 1 / model.bias.item())

    def begin():
        return Stopping(model, Recipe(None, [], STEPS, 0, 1, (0, 0), error=error), torch.ones(1), torch.zeros(1))

    stopping = begin()
    while len(progress) < stopping.end:
        progress.append(stopping.progress_at(len(progress)))
        model.bias += 1
        if len(progress) % 50 == 0 or len(progress) == stopping.end:
            stopping.observe(len(progress))
        if len(progress) == resumed_at:
            state, stopping = stopping.state, begin()
            stopping.state = state
    stopping.keep_best()
    return model.bias.item(), progress


def worse_after_200(steps, slope=1e-4):
    return 1 + slope * abs(steps - 200)


def test_a_run_that_keeps_improving_follows_its_schedule():
    assert pace(lambda steps: 2 / steps) == (STEPS, [step / STEPS for step in range(STEPS)])


def test_a_run_that_stalls_takes_its_best_weights_through_the_rest_of_the_schedule():
    steps, progress = pace(worse_after_200)
    assert steps == 300
    assert progress[449] == 0.449
    torch.testing.assert_close(torch.tensor(progress[450:]), torch.linspace(0.2, 1, 101)[:-1])


def test_the_best_weights_are_kept_if_that_does_harm():
    assert pace(lambda steps: worse_after_200(steps, slope=1e-2))[0] == 200


def test_it_resumes_on_the_way():
    assert pace(worse_after_200, resumed_at=450) == pace(worse_after_200, resumed_at=500) == pace(worse_after_200)
