"""A stand-in for the training loop, on a thread, with real Gaussians and the real viewers."""

import threading
import time
from argparse import Namespace
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.factory import make_renderer
from scene.loading import load_scene
from scene.view import Lens, View
from splatwright.viewer import RunStatus, ViewedModel, open_viewers
from tests.support.scenes import write_scene
from tests.support.splats import orbit_view, random_gaussians


class Run:
    def __init__(self, stack, cameras, ports, gaussians=None, **model):
        self.iteration, self.iterations, self.stopping = 0, 10**9, False
        self.saves = []
        device = torch.device("cpu")
        # A renderer serves one thread, so tests draw with another than the viewer's.
        self.renderer, served = (
            make_renderer(choose("auto", device).backend, gaussians or random_gaussians(30), device)
            for _ in range(2)
        )
        defaults = {
            "renderer": lambda: served,
            "background": (0.0, 0.0, 1.0),
            "source_path": "/scenes/여우",
            "save": self.save,
            "stopping": lambda: self.stopping,
        }
        self.model = ViewedModel(views=cameras, **defaults | model)
        self.queue = stack.enter_context(open_viewers(self.model, **ports))
        self.thread = threading.Thread(target=self._train, daemon=True)
        self.thread.start()
        stack.callback(self.stop)

    def port(self, viewer):
        return self.queue.addresses[viewer][1]

    def save(self):
        self.saves.append((self.iteration, threading.current_thread()))
        return f"iteration_{self.iteration}"

    def stop(self):
        self.stopping = True
        self.thread.join(30)
        assert not self.thread.is_alive()

    def advances(self, seconds=30):
        start, deadline = self.iteration, time.monotonic() + seconds
        while self.iteration < start + 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.iteration >= start + 3

    def _train(self):
        while not self.stopping:
            status = RunStatus(self.iteration, self.iterations, 0.125, 1234, 3)
            self.queue.serve(status)
            if status.finished:
                return
            time.sleep(0.005)
            self.iteration += 1


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_run(stack):
    return lambda cameras=(), ports=None, **options: Run(stack, cameras, ports or {}, **options)


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("scene"), views=8)
    loaded = load_scene(Namespace(source_path=folder)).train_views
    # A level ring, so that each camera sees the frusta across from it.
    views = [orbit_view(0.3 + index * np.pi / 4, 48, 36) for index in range(8)]
    names = [
        "<img src=x onerror=alert(1)> **a** {b} 여우.png",
        *(camera.name for camera in loaded[1:]),
    ]
    lens = Lens(48, 36, *[18 / np.tan(0.35)] * 2, 24, 18)
    return [
        View(
            name,
            view.world_to_camera[:, :3].T,
            view.position,
            lens,
            other.photo,
            held_out=view is views[7],
        )
        for view, other, name in zip(views, loaded, names)
    ]


@pytest.fixture
def run(start_run, cameras):
    return start_run(cameras, {"page_port": 0})


@pytest.fixture
def public(start_run, cameras, monkeypatch, capsys):
    """A run that believes that it serves the network, and the path of its link."""
    monkeypatch.setattr("splatwright.viewer.server._is_loopback", lambda _: False)
    run = start_run(cameras, {"page_port": 0})
    return run, urlsplit(capsys.readouterr().out.split()[-1]).path
