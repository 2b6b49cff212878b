"""Signal handlers wait until a call has ended, so they find whole steps."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same_bits, in_own_process
from stepping import DIMS, Counting

import heterps
from heterps.checkpoint import parts


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, before) is handler


@contextlib.contextmanager
def signal_at_call(place, number):
    """Sends the signal at that call of one of heterps's functions. Gives the calls so far."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("heterps."):
            calls.append(frame.f_code.co_name)
            if len(calls) == place + 1:
                signal.raise_signal(number)

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_any_point_of_a_step_leaves_the_tables_at_one_step(device, tmp_path):
    model, interruptions = Counting(device), 0
    with handling(signal.SIGINT, signal.default_int_handler):
        for place in itertools.count():
            try:
                with signal_at_call(place, signal.SIGINT) as calls:
                    model.step(torch.arange(20) + 20 * place)  # The tables grow now and then.
            except KeyboardInterrupt:
                interruptions += 1
            if len(calls) <= place:
                break
            model.optimizer.zero_grad()
            assert len(model.clocks()) == 1, calls[place]
    assert interruptions == place > 50
    heterps.save(tmp_path, model)
    heterps.load(tmp_path, loaded := Counting(device))
    assert loaded.clocks() == model.clocks()


def test_a_handler_that_saves_at_any_point_of_a_step_saves_one_step(device, tmp_path):
    model, loaded = Counting(device), Counting(device)
    with handling(signal.SIGTERM, lambda *_: heterps.save(tmp_path / str(place), model)):
        for step, place in enumerate(itertools.count(0, 5)):
            with signal_at_call(place, signal.SIGTERM) as calls:
                model.step(torch.arange(20) + 20 * place)
            if len(calls) <= place:
                break
            heterps.load(tmp_path / str(place), loaded)
            assert loaded.clocks() in ({step}, {step + 1}), calls[place]
    assert model.clocks() == {step + 1}
    assert step > 10


def test_ctrl_c_at_any_point_of_a_load_leaves_the_old_step_or_the_new(device, tmp_path):
    model = Counting(device)
    for step in (1, 2):
        model.step(torch.arange(20 * step))
        heterps.save(tmp_path / str(step), model)
    outcomes = set()
    with handling(signal.SIGINT, signal.default_int_handler):
        for place in itertools.count(0, 61):
            heterps.load(tmp_path / "1", model)
            with contextlib.suppress(KeyboardInterrupt), signal_at_call(place, 2) as calls:
                heterps.load(tmp_path / "2", model)
            if len(calls) <= place:
                break
            (step,) = model.clocks()
            outcomes.add(step)
    assert outcomes == {1, 2}


def test_a_warning_that_is_an_error_comes_after_the_whole_step():
    model = Counting("cpu")
    model.step(torch.arange(3))
    for module in (model.first, model.second):
        (module(dict.fromkeys(DIMS, torch.arange(3))).values() * torch.inf).sum().backward()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="dropped"):
        model.optimizer.step()
    with warnings.catch_warnings(action="ignore"):
        assert {model.comm(name).stats()["tables"][name]["steps"] for name in DIMS} == {2}


@pytest.fixture
def while_writing(monkeypatch):
    """Takes a function, which the next save calls once, as it begins its first part."""
    fill, due = parts.PartWriter.fill, []
    monkeypatch.setattr(
        parts.PartWriter, "fill", lambda *given: (due and due.pop()(), fill(*given))
    )
    return due.append


def test_ctrl_c_ends_a_save_and_the_old_checkpoint_stays(tmp_path, while_writing):
    model = Counting("cpu")
    heterps.save(tmp_path, model)
    model.step(torch.arange(3))
    while_writing(lambda: signal.raise_signal(signal.SIGINT))
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        heterps.save(tmp_path, model)
    heterps.load(tmp_path, model)
    assert model.clocks() == {0}


def test_a_handler_that_saves_waits_for_a_running_save(tmp_path, while_writing):
    model = Counting("cpu")
    model.step(torch.arange(3))
    while_writing(lambda: signal.raise_signal(signal.SIGTERM))
    with handling(signal.SIGTERM, lambda *_: heterps.save(tmp_path, model, extra="handler")):
        heterps.save(tmp_path, model, extra="loop")
    assert heterps.read_extra(tmp_path) == "handler"


def presses_that_end_a_save(folder):
    def press(*_):
        for _ in range(3):
            presses.append(True)
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.3)

    model, presses = Counting("cpu"), []
    model.step(torch.arange(3))
    parts.PartWriter.fill = press
    signal.signal(signal.SIGINT, lambda *_: heterps.save(f"{folder}/handler", model))
    with pytest.raises(heterps.StateError, match="from within a save"):
        heterps.save(f"{folder}/loop", model)
    return len(presses)


def test_a_second_ctrl_c_reaches_its_handler_during_a_save_but_cannot_save(tmp_path):
    assert in_own_process(presses_that_end_a_save, str(tmp_path)) == 2


def test_ctrl_c_ends_a_wait_for_another_threads_save(tmp_path):
    def hold(*_):
        inside.set()
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        assert interrupted.wait(60)

    model, inside, interrupted = Counting("cpu"), threading.Event(), threading.Event()
    keys = torch.arange(3)
    rows = model.comm("a").pull_sparse("a", keys)
    model.register_state_dict_pre_hook(hold)
    with handling(signal.SIGINT, signal.default_int_handler), ThreadPoolExecutor(1) as pool:
        saving = pool.submit(heterps.save, tmp_path, model)
        with pytest.raises(KeyboardInterrupt):
            inside.wait(60), model.comm("a").erase("a", keys)
        interrupted.set()
        saving.result()
    assert_same_bits(model.comm("a").find("a", keys), (rows, torch.ones(3, dtype=torch.bool)))
