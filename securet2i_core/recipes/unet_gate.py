"""The `switch` recipe: the order of the UNet gate's jobs, and their inputs."""

from functools import cached_property

from torch import Tensor

from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet.artifacts import assemble_editor
from securet2i_core.recipes.base import Recipe, RoundResult
from securet2i_core.recipes.subject.in_edit import extract_edit_features
from securet2i_core.recipes.subject.in_inversion import (
    extract_inversion_features,
    supports_inversion_probe,
)
from securet2i_core.recipes.unet_gate_jobs import (
    DetectorSpec,
    EditProbeSpec,
    InversionProbeSpec,
    PruningSpec,
    SteeringSpec,
    store_probe_features,
)
from securet2i_core.training.executor import Executor, Job
from securet2i_core.training.job_spec import JobOutputs, JobSpec, StoredTensors
from securet2i_core.utils import storage


class UNetGateRecipe(Recipe):
    probe_features: StoredTensors | None = None
    """The subject probe's training data, extracted once for all rounds."""

    @property
    def rounds(self) -> int:
        return self.run_inputs.config.switch.rounds

    def train_round(self, executor: Executor, failures: Tensor) -> RoundResult:
        jobs = [] if SteeringSpec.name in self.outputs.directories else self._create_editor_jobs()
        for job in jobs:
            self.outputs = self.outputs.with_job(job)
        jobs.append(self._create_detector_job(failures))
        executor.fit(jobs)
        self.outputs = self.outputs.with_job(jobs[-1])
        if self.run_inputs.config.scope == "subject":
            jobs.append(self._create_probe_spec(executor, failures).create_job(self.work_directory))
            Executor().fit(jobs[-1:])  # A linear probe needs no workers.
            other_probes = (EditProbeSpec.name, InversionProbeSpec.name)
            self.outputs = self.outputs.without(*other_probes).with_job(jobs[-1])
        model_directory = self.work_directory / "assembled"
        with storage.atomic_directory(model_directory) as directory:
            assemble_editor(self.run_inputs.editor, self.outputs.directories).save(directory)
        protected = EditorRef.from_directory(model_directory)
        return RoundResult(protected, jobs, self.outputs.directories)

    def get_shared_jobs(self) -> list[Job]:
        return self._create_editor_jobs()[:1]

    @cached_property
    def _marks_subject(self) -> bool:
        run_inputs = self.run_inputs
        return run_inputs.config.scope == "subject" and supports_inversion_probe(run_inputs.editor)

    def _create_editor_jobs(self) -> list[Job]:
        """Returns the jobs that depend on no list. They are cached, and run once for an editor."""
        config, editor = self.run_inputs.config, self.run_inputs.editor
        switch, cache_directory = config.switch, storage.get_cache_directory()
        pixels = self.run_inputs.anchors.inputs
        anchors = StoredTensors.write(self.work_directory, {"pixels": pixels})
        pruning = PruningSpec(
            editor, anchors, switch.taken_share, switch.repair_samples, config.seed
        )
        pruning_job = pruning.create_job(cache_directory)
        stages = JobOutputs.from_directories({}).with_job(pruning_job)
        steering = SteeringSpec(
            editor, stages, anchors, config.vague, switch.arm_updates, config.seed
        )
        return [pruning_job, steering.create_job(cache_directory)]

    def _create_detector_job(self, failures: Tensor) -> Job:
        config, editor = self.run_inputs.config, self.run_inputs.editor
        is_warm = DetectorSpec.name in self.outputs.directories
        settings = self.get_round_settings(failures, config.switch.teach_updates, is_warm)
        spec = DetectorSpec(
            config, editor, self.outputs, self.stored_images, settings, self._marks_subject
        )
        return spec.create_job(self.work_directory)

    def _create_probe_spec(self, executor: Executor, failures: Tensor) -> JobSpec:
        run_inputs = self.run_inputs
        if self.probe_features is None:
            if self._marks_subject:
                features = extract_inversion_features(executor, run_inputs)
            else:
                pruning_directory = self.outputs.directories[PruningSpec.name]
                features = extract_edit_features(executor, run_inputs, pruning_directory)
            self.probe_features = store_probe_features(self.work_directory, features)
        spec_class = InversionProbeSpec if self._marks_subject else EditProbeSpec
        return spec_class(
            run_inputs.config, run_inputs.editor, self.probe_features, failures.tolist()
        )
