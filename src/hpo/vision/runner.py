"""Carries out an image sweep's jobs in a worker: trains or evaluates a trial, and names any failure."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace

import safetensors.torch
import torch

from hpo.core.errors import StorageError
from hpo.core.job import CheckpointIO, Heartbeat, Job, JobResult, JobStatus, Phase, Progress
from hpo.core.task import WorkerResources
from hpo.devices.check import device_name
from hpo.devices.setup import set_up_device
from hpo.host.memory import is_out_of_memory
from hpo.models.card import ModelAssets, network_tensors
from hpo.models.network import count_parameters, measure
from hpo.training.batch_loader import BatchLoader
from hpo.training.compilation import Compiler
from hpo.training.inputs import Forward
from hpo.training.learner import DivergedError, create_learner
from hpo.training.model import Model
from hpo.training.out_of_memory import free_memory
from hpo.training.training_job import TrainingJob
from hpo.vision.model_factory import ModelFactory
from hpo.vision.testing import run_test

_SECONDS_TO_COMPILE = 300
"""With less of the time budget left, nothing more is compiled."""


class VisionRunner:
    def __init__(
        self,
        factory: ModelFactory,
        resources: WorkerResources,
        is_local: bool,
        *,
        compiles: bool = False,
        cuda_graphs: bool = False,
        checkpoint_interval: float = 0,
    ) -> None:
        """`is_local` says that all of the sweep's workers are on this machine."""
        self._compiler, self._checkpoint_interval = Compiler() if compiles else None, checkpoint_interval
        self._factory, self._is_local, self._threads = factory, is_local, max(1, int(resources.cpus))
        self._cuda_graphs = cuda_graphs
        device = set_up_device(resources.cpus, resources.gpus)
        self._loader = BatchLoader(factory.images, device, resources.gpus or 1.0)

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        try:
            try:
                free_memory()
                torch.set_num_threads(self._threads * (1 + self._is_local * job.idle_workers))
                factory = self._factory
                if job.earlier_code is not None:
                    factory = factory.with_code(job.config["model"], job.earlier_code)
                loader = self._loader if job.fold is None else self._loader.validating_on(job.fold)
                model = Model(factory.card(job.config), factory.assets, loader, job.seed)
                if job.is_test:
                    return JobResult(JobStatus.DONE, test=run_test(job, model, checkpoints))
                return self._train(job, model, factory.assets, checkpoints)
            finally:
                checkpoints.finish_saving()
        except DivergedError as error:
            return JobResult(JobStatus.DIVERGED, str(error))
        except StorageError as error:
            return JobResult(JobStatus.NOT_SAVED, str(error))
        except torch.AcceleratorError:
            raise  # The device is unusable for the rest of this process, so the worker must be replaced.
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                return JobResult(JobStatus.OUT_OF_MEMORY, str(error) or "The machine has run out of memory.")
            return JobResult(JobStatus.FAILED, traceback.format_exc())

    def _train(self, job: Job, model: Model, assets: ModelAssets, checkpoints: CheckpointIO) -> JobResult:
        measurements = {"num_parameters": count_parameters(model.network), **job.measurements}
        if any(cost.name == "flops" for cost in job.objectives):  # As a constraint counts it, so that the two agree.
            measurements["flops"] = measure(model.card, replace(assets, pretrained={}), "flops")
        if job.parent is not None and not job.history:
            model.load_weights(network_tensors(safetensors.torch.load(checkpoints.read(job.parent.checkpoint))))
        progress = Progress(job.history, measurements, device_name(model.device))

        def compiled(model: Model) -> Forward:
            assert self._compiler is not None
            checkpoints.heartbeat(lambda: Heartbeat(Phase.COMPILING))
            is_late = job.deadline is not None and job.deadline.results_at - time.time() < _SECONDS_TO_COMPILE
            return self._compiler.compile(model, warn=warnings.append, reuse_only=is_late)

        warnings: list[str] = []
        captures = self._cuda_graphs and model.device.type == "cuda"
        if self._cuda_graphs and not captures:
            warnings.append("`cuda_graphs` has no effect, since the trials do not train on a CUDA device.")
        learner = create_learner(
            model, compiler=self._compiler and compiled, cuda_graphs=captures, warn=warnings.append
        )
        timings = TrainingJob(job, learner, checkpoints, progress, self._checkpoint_interval).run()
        return JobResult(JobStatus.DONE, timings=timings, warning=" ".join(warnings) or None)
