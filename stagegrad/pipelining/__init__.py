"""Pipeline-parallel training: a whole `Pipeline`, or the stages and the schedule of one."""

from stagegrad.pipelining._adapters.fitted import FittedSchedule
from stagegrad.pipelining._adapters.stage import PipelineStage, build_stage
from stagegrad.pipelining._pipeline import Pipeline
from stagegrad.pipelining._runtime.devices import init_distributed
from stagegrad.pipelining._stage.summary import StepSummary
from stagegrad.pipelining._stage.timing import TimedPass
from stagegrad.pipelining._training.batches import Microbatches, Whole

__all__ = [
    "FittedSchedule",
    "Microbatches",
    "Pipeline",
    "PipelineStage",
    "StepSummary",
    "TimedPass",
    "Whole",
    "build_stage",
    "init_distributed",
]
