"""Cuts and adopts that go on in a thread, against a daemon whose orders the test gives."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import p2pd
from p2pd.learner.replica import Replica
from tests.harness import until


@pytest.fixture
def model(device):
    made = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2, affine=False)).to(device)
    nn.init.zeros_(made[0].weight)
    return made


@contextmanager
def held_up(method):
    """That method of the replica waits in its thread until the block ends."""
    real, released = getattr(Replica, method), threading.Event()

    def slow(*arguments):
        released.wait()
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replica, method, slow)
        try:
            yield
        finally:
            released.set()


def train(swarm, model, steps=1):
    """Each step adds 1 to every weight."""
    for _ in range(steps):
        model[0].weight.data += 1
        swarm.step(work=1, loss=float(model[0].weight.detach()[0, 0]))


def wait_for(swarm, condition):
    until(lambda: swarm.step(work=0) or condition())


def head_of(daemon, value):
    return daemon.tip() | {"0.weight": torch.full((2, 2), value)}


def test_steps_go_on_during_a_cut_and_an_adopt_and_each_lands_in_one_delta(daemon, model):
    with p2pd.attach(model, daemon.home.path) as swarm:
        swarm._exchanger.overlaps = True
        train(swarm, model, 2)
        with held_up("_write"):
            model[1].running_mean.fill_(5)
            daemon.order_cut()
            train(swarm, model)
            model[1].running_mean.fill_(6)
            daemon.order_head(head_of(daemon, 100.0))
            train(swarm, model, 4)
            assert (swarm.cuts, swarm.round) == (0, 0)
        with held_up("stage"):
            wait_for(swarm, lambda: swarm.cuts)
            train(swarm, model, 2)
            with swarm.at_head():
                assert (swarm.round, model[0].weight.max()) == (0, 0)
        first = daemon.next_report("cut")
        assert (first["work"], first["loss"], first["start"]["round"]) == (3, 2.0, 0)
        assert first["tensors"]["0.weight"].unique().tolist() == [3]
        assert first["tensors"]["1.running_mean"].tolist() == [5, 5]
        wait_for(swarm, lambda: swarm.round)
        assert model[0].weight.unique().tolist() == [106]
        daemon.order_cut()
        wait_for(swarm, lambda: swarm.cuts == 2)
        second = daemon.next_report("cut")
        assert (second["work"], second["start"]["round"]) == (6, 1)
        assert second["tensors"]["0.weight"].unique().tolist() == [6]
        daemon.order_head(head_of(daemon, 7.0), finished=True)
        wait_for(swarm, lambda: swarm.finished)
        assert model[0].weight.unique().tolist() == [7]


def test_a_cut_that_cannot_be_written_stays_in_hand(daemon, model, caplog):
    with p2pd.attach(model, daemon.home.path) as swarm:
        swarm._exchanger.overlaps = True
        folder = daemon.home.handover_folder
        folder.rename(folder.with_name("away"))
        daemon.order_cut()
        train(swarm, model)
        wait_for(swarm, lambda: "The work stays in hand" in caplog.text)
        folder.with_name("away").rename(folder)
        train(swarm, model)
        daemon.order_cut()
        wait_for(swarm, lambda: swarm.cuts)
        cut = daemon.next_report("cut")
        assert (cut["work"], cut["tensors"]["0.weight"].unique().tolist()) == (2, [2])


def test_a_cut_that_finds_the_device_full_is_written_between_two_steps(daemon, model, monkeypatch):
    def whitened(_replica, batch):
        if threading.current_thread() is not threading.main_thread():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return batch

    monkeypatch.setattr(Replica, "_whitened", whitened)
    with p2pd.attach(model, daemon.home.path) as swarm:
        swarm._exchanger.overlaps = True
        daemon.order_cut()
        train(swarm, model, 3)
        wait_for(swarm, lambda: swarm.cuts)
        cut = daemon.next_report("cut")
        assert (cut["work"], cut["tensors"]["0.weight"].unique().tolist()) == (1, [1])


def test_a_reset_during_a_cut_drops_only_the_steps_after_it(daemon, model):
    with p2pd.attach(model, daemon.home.path) as swarm:
        swarm._exchanger.overlaps = True
        with held_up("_write"):
            daemon.order_cut()
            train(swarm, model, 3)
        swarm.reset()
        assert [daemon.next_report("cut", "reset")["work"] for _ in range(2)] == [1, 2]
        assert model[0].weight.unique().tolist() == [0]
