"""Our encoder as a process, and the real vLLM in this one, where its steps can be watched."""

import inspect
import json
import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.ec_transfer import ensure_ec_transfer_shutdown, get_ec_transfer

from mmhandoff.adapters.models.hub import model_folder
from mmhandoff.adapters.vllm import describe, render
from mmhandoff.adapters.vllm.target import without_tower
from mmhandoff.cli.run import DEFAULT_MODEL
from mmhandoff.client import Client
from tests.support import newer_oracle, services, tiny_models
from tests.support.oracle import TOLERANCE, Oracle
from tests.vllm.environment import SMALL

_NAMES = map(str, count())
BOTH_WAYS = {"attention_backend": "CUSTOM"}  # see platform/torch_platform/both_ways.py


class Model:
    def __init__(self, folder, family, dtype, **sizes):
        is_real = family == "smolvlm"
        self.folder = (
            model_folder(DEFAULT_MODEL) if is_real else tiny_models.build(folder, family, **sizes)
        )
        self.family, self.dtype = family, dtype
        self.encoder = services.encoder_from_main(
            self.folder, f"--dtype={dtype}", "--bulk-listen=127.0.0.1:0"
        )

    @cached_property
    def oracle(self):
        return Oracle(self.folder, getattr(torch, self.dtype))

    @cached_property
    def client(self):
        return Client(encoder=self.encoder.address)

    def answers(self, *requests):
        if self.family == "qwen2_5_vl":
            return newer_oracle.answers(self.folder, requests)
        return [self.oracle.answer(request) for request in requests]

    def inline(self, request):
        with self.client.encode(request) as leased:
            return self.client.fetch(leased)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.encoder:
            self.client.close()


@dataclass
class Run:
    """What one request did. `steps` has the positions that reached the first layer."""

    steps: list = field(default_factory=list)
    output: object = None

    @property
    def logprobs(self):
        answer = self.output.outputs[0]
        return [at[id].logprob for id, at in zip(answer.token_ids, answer.logprobs, strict=True)]

    def differences(self, expected):
        """The names of what differs from the oracle. Negative controls use this too."""
        answer = self.output.outputs[0]
        if answer.finish_reason == "error":
            return ["error"]
        seen = np.concatenate(self.steps, axis=-1)[..., -self._num_computed(expected) :]
        agreement = {
            "positions": np.array_equal(seen, positions_of(expected)[..., self.cached_tokens :]),
            "token_ids": list(answer.token_ids) == expected.token_ids,
            "logprobs": len(self.logprobs) == len(expected.logprobs)
            and np.allclose(self.logprobs, expected.logprobs, 0, TOLERANCE),
        }
        return [name for name, agrees in agreement.items() if not agrees]

    @property
    def cached_tokens(self):
        return self.output.num_cached_tokens

    def _num_computed(self, expected):
        return positions_of(expected).shape[-1] - self.cached_tokens


def positions_of(expected):
    """Of the prompt, and of each generated token that is fed back."""
    indices = np.arange(len(expected.prompt) + len(expected.token_ids) - 1)
    if expected.positions is None:
        return indices
    generated = np.tile(indices[len(expected.prompt) :] + expected.delta, (3, 1))
    return np.concatenate([expected.positions, generated], axis=1)


class Bench:
    def __init__(self, model, make_arguments=without_tower, **given):
        arguments = make_arguments(model.folder, **SMALL | {"dtype": model.dtype} | given)
        # An engine that failed to start leaves its connector and its process groups behind.
        ensure_ec_transfer_shutdown()
        cleanup_dist_env_and_memory()
        with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
            self.engine = LLM(**arguments).llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self._budget = self.scheduler.max_num_scheduled_tokens
        self._steps = []
        self.is_gated = getattr(self.scheduler.ec_connector, "_is_gated", False)
        self.start_early(False)
        self.engine.apply_model(self._watch)

    @cached_property
    def target(self):
        return describe(self.engine.vllm_config)

    @property
    def tower_parameters(self):
        names = (name for name, _ in self.module.named_parameters())
        return [name for name in names if re.search("visual|vision|connector|tower", name)]

    def _watch(self, model):
        self.module = model
        language = model.get_language_model()
        layer = getattr(language, "model", language).layers[0]
        if "positions" not in inspect.signature(layer.forward).parameters:  # one of transformers'
            layer = model

        def record(_, args, options):
            given = inspect.signature(layer.forward).bind(*args, **options).arguments
            self._steps.append(given["positions"].numpy().copy())

        layer.register_forward_pre_hook(record, with_kwargs=True)

    def start_early(self, is_on):
        """While it is off, a request waits for all of its rows, so a test chooses the steps."""
        if self.is_gated:
            self.scheduler.ec_connector._is_gated = is_on

    @property
    def held_bytes(self):
        """In the worker, once it has been told which requests have ended."""
        self.engine.step()
        return get_ec_transfer()._fetcher._copies.held_bytes

    def render(self, handoff, max_tokens=4):
        return render(handoff, self.target, greedy(max_tokens))

    def add(self, rendered):
        """The name under which its outputs come."""
        self.engine.add_request(name := next(_NAMES), *rendered)
        return name

    def compute(self, num_tokens=None):
        """Step until the model has run once, on at most so many tokens, or a request has ended."""
        self.scheduler.max_num_scheduled_tokens = num_tokens or self._budget
        before = len(self._steps)
        while not (outputs := self.engine.step()) and len(self._steps) == before:
            assert self.engine.has_unfinished_requests()
            time.sleep(0.002)  # as vLLM's own loop does, for the thread that fetches
        return outputs

    def finish(self):
        """The last output of each request, by name."""
        outputs = {}
        while self.engine.has_unfinished_requests():
            outputs |= {output.request_id: output for output in self.compute()}
        return outputs

    def run(self, rendered, cut=None, meanwhile=lambda: None):
        """One request alone, whose first chunk has `cut` tokens."""
        self._steps.clear()
        name = self.add(rendered)
        try:
            outputs = {output.request_id: output for output in self.compute(cut)}
            assert not cut or self._steps[0].shape[-1] == cut
            meanwhile()
            outputs |= self.finish()
        except Exception:
            self.engine.abort_request([name])
            raise
        return Run(list(self._steps), outputs[name])

    def until_nothing_is_held(self):
        deadline = time.monotonic() + 30
        while self.scheduler.ec_connector and self.held_bytes:
            assert time.monotonic() < deadline, "rows are still held"
            time.sleep(0.001)

    def forget_rows(self):
        """With no request left, those in vLLM's encoder cache and in the worker's."""
        self.until_nothing_is_held()
        self.engine.reset_encoder_cache()

    def forget(self):
        assert self.engine.reset_prefix_cache()
        self.forget_rows()

    def sweep(self, render_anew, expected, cuts):
        """What differs from the oracle, for each cut at which anything does."""
        found = {}
        for cut in cuts:
            self.forget()
            run = self.run(render_anew(), cut)
            assert run.cached_tokens == 0
            if differences := run.differences(expected):
                found[cut] = differences
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.engine_core.shutdown()


def greedy(max_tokens=4):
    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)


def stock(model):
    """The engine arguments that choose vLLM's own model."""
    config = json.loads((model.folder / "config.json").read_text())
    return {"hf_overrides": {"architectures": config["architectures"]}}
