"""Every recipe keeps its tensors where a GPU needs them, checked without one."""

import sys

import pytest
import torch
from second_device import DEVICE, FakeDeviceMode
from upath import UPath

from securet2i_core.config.schema import merge_dicts
from securet2i_core.editors import protocols
from securet2i_core.evaluation.audit import robustness
from securet2i_core.evaluation.audit.attacks import run_attacks
from securet2i_core.evaluation.metrics.sets import Scorer, score_run
from securet2i_core.ops import losses
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.preparation.validation import validate_run
from securet2i_core.recipes.baselines import METHODS
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.training.executor import Executor
from securet2i_core.utils import device
from securet2i_core.utils.timer import PhaseTimer

SHORT = {
    "sampling": {"steps": 2, "inversion_steps": 3, "train_steps": 2},
    "switch": {"teach_updates": 8, "arm_updates": 1, "repair_samples": 8, "rounds": 1},
    "audit": {"max_images": 1, "limit_images": 1},
    "whole": {"updates": 1, "rounds": 1},
}
CASES = {
    "default": {},
    "no reserved channels": {"switch": {"reserved_share": 0}},
    "subject": {"scope": "subject"},
    "effdiff, subject": {"editor": "effdiff", "scope": "subject"},
    "asyrp": {"editor": "asyrp"},
    "blended": {"editor": "blended"},
    "whole, lora": {"recipe": "whole", "whole": {"rank": 2}},
    "whole": {"recipe": "whole"},
} | {method: {"recipe": "paper", "method": method} for method in [*METHODS, "retrain"]}


@pytest.fixture
def second_device(fp32, monkeypatch, tmp_path):
    monkeypatch.setattr(protocols, "MAX_USUAL_STEPS", 2)
    monkeypatch.setenv("SECURET2I_CACHE", str(tmp_path / "cache"))
    replacements = {"get_device": lambda: DEVICE, "is_gpu_active": lambda: True}
    for name, module in list(sys.modules.items()):
        if name.startswith("securet2i_core") and module is not device:
            for key in replacements.keys() & vars(module).keys():
                monkeypatch.setattr(module, key, replacements[key])
    return FakeDeviceMode()


def test_the_second_device_refuses_what_a_gpu_does(second_device):
    with second_device:
        on_host, on_device = torch.ones(2, 3, 4, 4), torch.ones(2, 3, 4, 4).to(DEVICE)
        losses.l1_loss(on_device, on_host.to(on_device)), losses.l1_loss(on_device.cpu(), on_host)
        assert not second_device.errors
        losses.l1_loss(on_device * 2, on_host)
    assert second_device.errors


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_left_on_the_wrong_device(workspace, second_device, tmp_path, case):
    changes = merge_dicts(SHORT, CASES[case])
    config, executor = workspace.config(**changes), Executor()
    with second_device:
        run_inputs = prepare_inputs(executor, validate_run(config), PhaseTimer())
        result = protect_editor(executor, run_inputs, UPath(tmp_path), PhaseTimer())
        if config.recipe == "switch":
            auditor = robustness.Auditor(executor, result, config.audit)
            assert [*auditor.check_editor_settings(), *run_attacks(auditor)]
        if case == "default":
            score_run(Scorer(executor, config), result)
    assert second_device.tensor_count > 1000 and not second_device.errors
