import copy

import factories
import pytest
import torch
import torch.nn.functional as F
from upath import UPath

from securet2i_core.config.schema import OptimizerConfig
from securet2i_core.ops import schedule
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.losses import l1_loss
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.preparation.unrolled import Examples, create_unrolled_spec
from securet2i_core.preparation.validation import validate_run
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.training.executor import Executor
from securet2i_core.training.loop import TrainCallback, run_training
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer


def prepare_config(config):
    return prepare_inputs(Executor(), validate_run(config), PhaseTimer())


@pytest.mark.slow
def test_the_paper_recipe_is_algorithm_1(workspace, fp32, tmp_path):
    run_inputs = prepare_config(workspace.config(recipe="paper", paper={"epochs": 2, "batch": 1}))
    trained = (
        protect_editor(Executor(), run_inputs, UPath(tmp_path), PhaseTimer()).protected.load().unet
    )

    teacher = run_inputs.editor.load().unet
    student = copy.deepcopy(teacher).requires_grad_(True)
    optimizer = torch.optim.Adam(student.parameters(), 8e-6)

    def edit(unet, x):
        for t, s in ((500, 250), (250, 0), (0, None)):
            noise, a = unet(x, t).sample, schedule.ALPHA_BAR
            x = (x - (1 - a[t]).sqrt() * noise) / a[t].sqrt()
            x = x if s is None else a[s].sqrt() * x + (1 - a[s]).sqrt() * noise
        return x

    for _ in range(2):
        for row in range(8):
            x, latent = (
                run_inputs.dataset.inputs[row, None] / 127.5 - 1,
                run_inputs.latents[row, None],
            )
            target = apply_reference_blur(x) if row < 4 else edit(teacher, latent)
            F.l1_loss(edit(student, latent), target).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 1.3

    start, expected, actual = (
        torch.cat([p.flatten() for p in u.parameters()]) for u in (teacher, student, trained)
    )
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()


def create_small_spec(editor, **settings):
    pixels = factories.make_images(3, seed=0)
    examples, config = (
        Examples(pixels, editor.compute_latents(pixels, 0)),
        OptimizerConfig(**settings),
    )
    return create_unrolled_spec(
        "test", editor, examples, [3], config, lambda y, b: l1_loss(y, b["x"]), 0
    )


@pytest.mark.parametrize("unroll", ["chain", "stepwise", "single"])
def test_resuming_from_any_checkpoint_gives_the_same_weights(make_editor, unroll):
    class RecordingCallback(TrainCallback):
        checkpoint_seconds = 0

        def __init__(self, state=None):
            self.states, self.state = [], state

        def save(self, state):
            self.states.append(copy.deepcopy(state))

        def restore(self):
            return self.state

    uninterrupted, callback = make_editor(train_steps=2), RecordingCallback()
    loss_history = run_training(
        create_small_spec(uninterrupted, epochs=2, batch=2, unroll=unroll), callback
    )
    assert len(callback.states) == 3
    for state in callback.states:
        resumed = make_editor(train_steps=2)
        assert (
            run_training(
                create_small_spec(resumed, epochs=2, batch=2, unroll=unroll),
                RecordingCallback(state),
            )
            == loss_history
        )
        assert all(map(torch.equal, resumed.parameters(), uninterrupted.parameters(), strict=True))


def test_recomputing_activations_changes_no_update(make_editor):
    loss_histories = [
        run_training(create_small_spec(make_editor(), epochs=1, recompute=on), TrainCallback())
        for on in (False, True)
    ]
    assert loss_histories[0] == pytest.approx(loss_histories[1], rel=1e-4)


def test_the_learning_rate_follows_the_paper_and_then_stops_growing(make_editor):
    spec = create_small_spec(make_editor(), epochs=5000, batch=3)
    factors = [spec.rate_factor(epoch) for epoch in (0, 14, 49, 4999)]
    assert factors == pytest.approx([1, 1.3**14, 40, 40])


def test_a_loss_that_is_not_finite_stops_training(make_editor):
    with pytest.raises(UserError, match="lower the learning rate"):
        run_training(
            create_small_spec(make_editor(), learning_rate=1e30, epochs=3), TrainCallback()
        )


@pytest.mark.slow
def test_changed_images_weights_or_settings_never_reuse_a_cached_editor(workspace, tmp_path):
    def get_editor_hash(**changes):
        return prepare_config(workspace.config(**changes)).editor.weights_hash

    others = factories.save_images(tmp_path / "others", factories.make_images(24, seed=3))
    first = get_editor_hash()
    assert get_editor_hash(others=str(others)) == first
    for file, image in zip(
        sorted(others.iterdir()),
        sorted(factories.save_images(tmp_path / "new", factories.make_images(24, 4)).iterdir()),
        strict=True,
    ):
        image.replace(file)
    factories.make_random_unet().save_pretrained(tmp_path / "backbone")
    changed = [
        get_editor_hash(others=str(others)),
        get_editor_hash(backbone=str(tmp_path / "backbone")),
        get_editor_hash(target="a painting"),
        get_editor_hash(sampling={"t0": 300}),
        get_editor_hash(seed=1),
    ]
    assert len({first, *changed}) == 6
