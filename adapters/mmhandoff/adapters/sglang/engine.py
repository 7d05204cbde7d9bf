"""SGLang as the prefill service's back end."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmhandoff.adapters.interface import Backend, RowSource, Step
from mmhandoff.adapters.sglang import calls
from mmhandoff.adapters.sglang.sampling import offered, sampling_params, steps
from mmhandoff.adapters.sglang.target import describe, engine_args
from mmhandoff.adapters.sglang.thread import EngineThread
from mmhandoff.adapters.shared.launch import ON_LOOPBACK, set_defaults, start_errors
from mmhandoff.adapters.shared.sampling import bad_schema
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.defaults import Default
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling

_NOT_COMPILED = "Failed to compile json grammar:"
# Arguments that the service's answers depend on.
_FIXED = {"incremental_streaming_output": True, "preferred_sampling_params": None}


class SglangEngine:
    def __init__(self, backend: Backend) -> None:
        self._scratch = TemporaryDirectory(prefix="mmhandoff-sglang-")
        set_defaults(environment(Path(self._scratch.name), backend.engine_args))
        with start_errors("SGLang"):
            self._thread = EngineThread(_arguments(backend))
        self._llm = self._thread.llm
        self._target = describe(self._llm)
        self.model = replace(self._target.model, name=backend.name)
        self.tokenizer = self._target.tokenizer
        self.context_tokens = self._target.context_tokens
        setting = self._llm.tokenizer_manager.config_value
        self.prefix_reuse = not setting("disable_radix_cache")
        self.chunk_tokens = max(setting("chunked_prefill_size") or 0, 0)  # -1 turns chunks off
        self.sampling_features = offered(self._llm)

    async def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        from mmhandoff.adapters.sglang.inputs import Deferred, prompt_of, read_output

        params = sampling_params(self._llm, sampling)
        params = await asyncio.to_thread(calls.within_positions, checked, self._target, params)
        deferred = Deferred.ready(await read_output(checked, rows))
        prompt = await asyncio.to_thread(prompt_of, checked, deferred)
        options: dict[str, Any] = {
            "return_logprob": True,
            "top_logprobs_num": sampling.top_logprobs,
        }
        request = self._llm, self._target, prompt, params, uuid.uuid4().hex
        outputs = self._thread.stream(partial(calls.generate, *request, **options))
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for step in steps(output, sampling):
                        yield step
        except InvalidRequestError as error:
            if _NOT_COMPILED in error.message:
                raise bad_schema("SGLang", error.message.partition(_NOT_COMPILED)[2]) from None
            raise

    def close(self) -> None:
        self._llm.shutdown()
        self._scratch.cleanup()


def environment(scratch: Path, given: Mapping[str, Any]) -> list[dict[str, str]]:
    groups = [
        {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"},  # or they would be taken after the temperature
    ]
    if not given.get("dist_init_addr"):
        # Otherwise it may open a socket to a public address to learn its own, and its ranks meet
        # at a port that is open on every interface.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (scratch / "ranks").as_uri()}
        if given.get("dp_size", 1) != 1:  # the ranks of every replica would meet in the one file
            meeting = {}
        groups.append({"SGLANG_HOST_IP": "127.0.0.1", **ON_LOOPBACK, **meeting})
    return groups


def _arguments(backend: Backend) -> dict[str, Any]:
    from sglang.srt.utils import get_device

    given = backend.engine_args
    _require_well_typed(given)
    for name, value in _FIXED.items():
        if given.get(name, value) != value:
            message = f"{name} cannot be set, since the service's answers depend on it"
            raise InvalidRequestError("setting.invalid", message)
    chosen = get_device() if backend.device == "auto" else backend.device
    device, _, number = chosen.partition(":")
    flags: dict[str, Any] = {
        "device": device,
        "base_gpu_id": int(number or 0),
        "dtype": "float32" if backend.dtype == "auto" and device == "cpu" else backend.dtype,
        "disable_radix_cache": not backend.prefix_cache_bytes,
        "log_level": "warning",
    }
    if not isinstance(backend.chunk_tokens, Default):
        flags["chunked_prefill_size"] = backend.chunk_tokens
    return engine_args(backend.folder, **flags | dict(given) | _FIXED)


def _require_well_typed(given: Mapping[str, Any]) -> None:
    """SGLang checks no types. A wrong one fails far from its cause, and "false" counts as true."""
    import msgspec
    from sglang.srt.server_args import ServerArgs

    types = {field.name: field.type for field in msgspec.structs.fields(ServerArgs)}
    if unknown := sorted(given.keys() - types.keys()):
        raise InvalidRequestError("setting.invalid", f"SGLang has no engine arguments {unknown}")
    for name, value in given.items():
        if isinstance(value, dict):  # SGLang takes an object for some that it declares as text
            continue
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            message = f"SGLang's engine argument {name} cannot be {value!r:.80}: {error}"
            raise InvalidRequestError("setting.invalid", message) from None
        except TypeError:  # msgspec cannot check a union of list types, such as that of lora_paths
            continue
