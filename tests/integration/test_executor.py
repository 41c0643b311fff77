"""The in-process executor and the Ray executor give the same results."""

import os
from pathlib import Path

import pytest
import torch
from upath import UPath

from ray_jobs.runtime.executor import open_ray_executor
from securet2i_core.config.schema import Config
from securet2i_core.training.executor import Executor
from securet2i_core.utils.errors import UserError


@pytest.mark.slow
def test_map_items_keeps_order_and_shapes_and_propagates_user_errors(tmp_path):
    def load_item(path):
        if path.stem == "invalid":
            raise UserError(f"{path}: not an image")
        return torch.ones(3, int(path.stem), 2), os.getpid()

    heights = [5, 1, 4, 2, 3]
    paths = [Path(f"{height}.png") for height in heights]
    with open_ray_executor(Config(backbone="unused", gpu=False), UPath(tmp_path)) as ray_executor:
        for executor in (Executor(), ray_executor):
            results = executor.map_items("Loading", load_item, paths, batch_size=2)
            assert [image.shape for image, _ in results] == [(3, height, 2) for height in heights]
            assert {pid != os.getpid() for _, pid in results} == {executor is ray_executor}
            assert executor.map_items("Loading", load_item, []) == []
            with pytest.raises(UserError) as raised:
                executor.map_items("Loading", load_item, [*paths, Path("invalid.png")])
            assert str(raised.value) == "invalid.png: not an image"

        rows = torch.arange(100.0)
        doubled = ray_executor.map("Doubling", lambda x: 2 * x, {"x": rows}, 64)
        assert torch.equal(doubled, 2 * rows)
