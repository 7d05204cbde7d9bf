import os
from contextlib import ExitStack
from functools import cache

import pytest

from tests.vllm.environment import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before vLLM is imported

from tests.support import tiny_models
from tests.support.oracle import Oracle
from tests.vllm.bench import Model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Models by family and dtype, each with an encoder service."""
    with ExitStack() as stack:

        @cache
        def start(family, dtype="float32"):
            return stack.enter_context(Model(tmp_path_factory.mktemp(family), family, dtype))

        yield start


@pytest.fixture(scope="session")
def qwen(model):
    return model("qwen3_vl")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Qwen3-VL, for vLLM's own server.

    A tool's grammar masks spare rows, which are likely enough at random to move every log-prob.
    The seed gives answers with no control token or half a character, which vLLM spells otherwise.
    """
    return tiny_models.build(tmp_path_factory.mktemp("served"), seed=21, spare_rows=False)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return Oracle(checkpoint)
