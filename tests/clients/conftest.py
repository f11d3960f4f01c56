"""These tests run other people's packages, in the environment that `make test-clients` builds."""

import os
import sys
import typing

import typing_extensions

collect_ignore = ["titan"]  # it has an environment of its own, and runs only when it is named

# Their data and models are made on the spot, so nothing may be fetched or reported.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", WANDB_MODE="disabled")

if sys.version_info < (3, 12):
    typing.override = typing_extensions.override  # all that megatron-core needs of 3.12
