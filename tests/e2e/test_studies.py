"""`compare` and `sweep`, each interrupted and resumed.

Every command starts its own Ray, as it does for a user. In a shared one, the interrupted sweep's
actor could keep the CPUs that the resumed sweep waits for."""

import pandas as pd
import pytest
from helpers import in_process, run_cli

from ray_jobs.tracking.tracker import connect_client
from ray_jobs.workflows import compare as compare_command
from ray_jobs.workflows import sweep as sweep_command
from securet2i_core.config.loader import load_config
from securet2i_core.experiments.compare.plan import load_comparison
from securet2i_core.experiments.sweep import compute_pareto_front


def get_child_runs(name):
    client, experiment = connect_client()
    parent, *_ = client.search_runs([experiment], f"attributes.run_name = '{name}'")  # The newest.
    assert parent.info.status == "FINISHED"
    return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")


@pytest.mark.slow
@in_process()
def test_compare_makes_every_table_and_resumes(workspace, tmp_path, monkeypatch):
    protect, calls = compare_command.protect_editor, []

    def interrupt_third_call(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return protect(*arguments)

    monkeypatch.setattr(compare_command, "protect_editor", interrupt_third_call)
    settings = [
        "held_out=0.5",
        "switch.teach_updates=20",
        "switch.arm_updates=5",
        "switch.rounds=1",
    ]
    command = [
        "compare",
        workspace.config_file,
        *settings,
        "compare.settings.asyrp.paper.epochs=1",
        "--out",
        tmp_path / "tables",
    ]
    assert run_cli(*command) == 130
    assert run_cli(*command) == 0
    assert len(calls) == 11 + 6 + 6 + 1
    assert len(get_child_runs("compare")) == 12 + 7 + 7

    tables = [pd.read_csv(tmp_path / "tables" / f"table{n}.csv") for n in range(1, 7)]
    assert [len(table) for table in tables] == [5, 6, 6, 6, 6, 7]
    assert not any(table.isna().any(axis=None) for table in tables)
    original = tables[0].iloc[0]
    assert (original["FID P"], original["Kept"], original["Leaked"]) == (0, "2 of 2", "2 of 2")
    assert (
        len(list((tmp_path / "tables").glob("*.png")))
        == len(list((tmp_path / "tables").glob("*.tex")))
        == 6
    )


def test_each_prompt_is_a_study_and_each_editor_gets_its_own_defaults(workspace):
    studies = load_comparison(str(workspace.config_file), ["compare.prompts=[[a cat, a dog]]"])
    configs = [study.run_spec.config for study in studies]
    assert [config.target for config in configs] == ["a <b>sketch</b>", "a dog"] * 3
    assert [config.paper.optimiser for config in configs[::2]] == ["adam", "sgd", "adam"]
    assert [config.sampling.train_steps for config in configs[::2]] == [3, 3, 1]


@pytest.mark.slow
def test_sweep_finds_a_front_and_resumes(workspace, tmp_path, monkeypatch):
    space = tmp_path / "space.yaml"
    space.write_text(
        f"base: {workspace.config_file}\ntrials: 4\n"
        f"config: {{switch: {{teach_updates: 80, arm_updates: 30}}}}\n"
        "search: {lambda_forbid: {loguniform: [1e-2, 5]}, vague.kind: {choice: [resize, box]}, "
        "switch.teach_updates: {uniform: [40, 80]}}"
    )
    record, started = sweep_command._TrialLogger.on_trial_complete, []

    def interrupt_second_trial(self, *arguments, **options):
        record(self, *arguments, **options)
        started.append(options["trial"].trial_id)
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(sweep_command._TrialLogger, "on_trial_complete", interrupt_second_trial)
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    assert run_cli("sweep", space, "--out", tmp_path / "search") == 130
    assert run_cli("sweep", space, "--out", tmp_path / "search") == 0
    trials, front = (
        pd.read_csv(tmp_path / "search" / f"{name}.csv", dtype={"trial": str})
        for name in ("trials", "front")
    )
    assert len(trials) == len(get_child_runs("sweep")) == 4
    assert started.count(started[0]) == 1 and started[0] in set(trials.trial)
    for point in front.itertuples():
        config = load_config(str(tmp_path / "search" / "configs" / f"{point.trial}.yaml"))
        assert config.lambda_forbid == pytest.approx(point.lambda_forbid)


def test_pareto_front():
    trials = pd.DataFrame({"blocked": [1, 0.9, 0.9, 0.5, 0.5], "kept": [0.2, 0.8, 0.7, 1, 0.9]})
    assert compute_pareto_front(trials).index.tolist() == [0, 1, 3]
