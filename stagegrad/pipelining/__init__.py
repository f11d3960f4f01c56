"""Pipeline-parallel training: a whole `Pipeline`, or the stages and the schedule of one."""

from stagegrad.pipelining._adapters.fitted import FittedSchedule
from stagegrad.pipelining._adapters.stage import PipelineStage, build_stage
from stagegrad.pipelining._pipeline import Pipeline
from stagegrad.pipelining._stage.summary import StepSummary
from stagegrad.pipelining._stage.timing import TimedPass

__all__ = ["FittedSchedule", "Pipeline", "PipelineStage", "StepSummary", "TimedPass", "build_stage"]
