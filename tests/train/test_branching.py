"""Operators on several streams give what they give on one, in whatever order a GPU may run them."""

import random
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from cvae_fast import branching, original
from cvae_fast.branching import Branching, Lanes, can_branch


@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_order_that_the_lanes_allow_gives_the_same_memory(count):
    rng, lanes, queues = random.Random(count), Lanes(count), [[] for _ in range(count)]
    expected, found, finished = [0] * 30, [0] * 30, set()

    def run(number, reads, writes, memory):
        result = hash((number, *(memory[x] for x in reads)))
        for x in writes:
            memory[x] = result

    for number in range(500):
        reads, writes = rng.sample(range(30), rng.randrange(4)), rng.sample(range(30), rng.randrange(3))
        task, waits = lanes.place(reads, writes)
        queues[task.lane].append((task, waits, partial(run, number, reads, writes)))
        run(number, reads, writes, expected)
    while ready := [queue for queue in queues if queue and finished.issuperset(queue[0][1])]:
        task, _, call = ready[-1].pop(0)  # the last lane runs as far ahead as it may
        call(found)
        finished.add(task)
    assert (len(finished), found) == (500, expected)


def test_independent_chains_get_a_lane_each():
    lanes = Lanes(3)
    placed = [lanes.place([chain], [chain]) for _ in range(5) for chain in range(3)]
    assert [(task.lane, waits) for task, waits in placed] == [(0, []), (1, []), (2, [])] * 5


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return [Mock() for _ in range(4)]


def test_a_change_through_a_view_waits_for_those_who_read_the_whole(streams):
    x = torch.ones(4)
    with Branching(streams):
        x.sin(), x.cos()
        torch._foreach_add_([x[2:]], 1)
    assert [len(stream.record_event.mock_calls) for stream in streams] == [2, 1, 0, 0]
    streams[0].wait_event.assert_called_once_with(streams[1].record_event())


@pytest.mark.parametrize("most_held", [0, 1 << 30])
def test_a_network_gets_the_same_gradients(streams, monkeypatch, most_held):
    monkeypatch.setattr(branching, "_MOST_HELD", most_held)
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(True), nn.Conv2d(4, 2, 3, bias=False))
    x, results = torch.randn(2, 1, 7, 7), []
    for mode in (nullcontext, Branching):
        with mode(streams):
            results.append(torch.autograd.grad(network(x).square().sum(), [*network.parameters()]))
    torch.testing.assert_close(*results)


def test_only_modules_whose_every_change_can_be_seen_branch():
    class Foreign(nn.Module):
        pass

    model = original.CausalVAE(scene="flow", image_shape=(1, 2, 2))
    assert [can_branch(nn.Sequential(model, x)) for x in (nn.ELU(), nn.BatchNorm1d(2), Foreign())] == [1, 0, 0]
