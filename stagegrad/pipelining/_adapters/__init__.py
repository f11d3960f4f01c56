"""`PipelineStage` and `FittedSchedule`: all that knows torch's pipelining."""
