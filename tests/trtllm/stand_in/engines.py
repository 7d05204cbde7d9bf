"""`LLM` and `MultimodalEncoder`. Each has a worker thread, which opens a request's handles."""

import asyncio
import copy
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as hf

from tests.trtllm.stand_in import handles, values, worker, zoo
from tests.trtllm.stand_in.handles import PortableContainer
from tests.trtllm.stand_in.processor import InputProcessor, mrope
from tests.trtllm.stand_in.sampler import Sampler
from tests.trtllm.stand_in.values import RequestError, require

TRANSFERS = {}  # what context_only requests hold for a decode worker, by request id


@dataclass(kw_only=True)
class Args:
    model: str
    max_num_tokens: int = 8192
    encoder_max_num_tokens: int | None = None
    max_seq_len: int | None = None
    enable_chunked_prefill: bool = False
    disable_overlap_scheduler: bool = False
    stream_interval: int = 1
    kv_cache_config: object = None
    cache_transceiver_config: object = None
    guided_decoding_backend: str | None = None
    speculative_config: object = None
    sampler_type: str = "auto"

    def __post_init__(self):
        defaults = {"enable_block_reuse": True, "tokens_per_block": 32, "mamba_state_config": {}}
        self.kv_cache_config = SimpleNamespace(**defaults | (self.kv_cache_config or {}))
        if self.cache_transceiver_config is not None:
            self.cache_transceiver_config = SimpleNamespace(**self.cache_transceiver_config)


class BaseWorker:
    """An engine's executor is one if the worker is in the caller's process, and else a proxy."""


class RequestOutput:
    """Responses wait in a queue, and change the output only as they are read."""

    def __init__(self, token_ids, disaggregated_params):
        self.prompt_token_ids, self.disaggregated_params = token_ids, disaggregated_params
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None)]
        self.finished, self.cached_tokens = False, 0
        self.responses, self._aborted = queue.Queue(), False
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None

    def abort(self):
        self._aborted = True

    def aborted(self):
        return self._aborted

    def result(self):
        while not self.finished:
            self._take(self.responses.get())
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert self._loop is asyncio.get_running_loop(), "it was not submitted on this loop"
        if self.finished:
            raise StopAsyncIteration
        while self.responses.empty():
            await asyncio.sleep(0.001)
        self._take(self.responses.get())
        return self

    def _take(self, response):
        self.finished = isinstance(response, Exception) or bool(response.get("reason"))
        if isinstance(response, Exception):
            raise response
        [answer] = self.outputs
        answer.finish_reason = response.get("reason")
        for token, logprobs in response.get("tokens", ()):
            answer.token_ids.append(token)
            if logprobs is not None:
                answer.logprobs.append(
                    {id: SimpleNamespace(logprob=logprobs[id]) for id in logprobs}
                )
        self.cached_tokens = response.get("cached", 0)
        self.disaggregated_params = response.get("params", self.disaggregated_params)


@cache
def _load(folder):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype="auto").eval()
    return hf.AutoProcessor.from_pretrained(folder), model.requires_grad_(False)


class _Base:
    kinds = None

    def __init__(self, model, **kwargs):
        os.write(1, b"[TensorRT-LLM] starting\n")
        unknown = kwargs.keys() - Args.__dataclass_fields__
        require(not unknown, f"{type(self).__name__} got invalid argument: {min(unknown or [''])}")
        self.args, self._hf_model_dir = Args(model=model, **kwargs), Path(model)
        processor, self._model = _load(str(model))
        self._kind = zoo.kind_of(self._model)
        self.input_processor = InputProcessor(processor, self._model, self.kinds.is_fixed)
        self._is_in_process = os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1"
        self._executor = BaseWorker() if self._is_in_process else object()
        self._worker = ThreadPoolExecutor(1)
        # For tests: every request; a gate for each step; and what the worker never reports.
        self.requests, self.gate, self.is_dead = [], threading.Semaphore(1 << 30), False
        self.real_max_seq_len = self.args.max_seq_len or 1 << 20
        self.too_long = self.kinds.too_long

    def preprocess(self, inputs, sampling_params=None, disaggregated_params=None):
        require(inputs.keys() & {"prompt", "prompt_token_ids"}, "no prompt", TypeError)
        given, params = disaggregated_params, None
        if given and given.multimodal_embedding_handles is not None:
            require(given.request_type != "generation_only", "a decode worker takes no rows")
            ids, params = self.input_processor.from_handles(inputs, given)
        elif "multi_modal_data" in inputs:
            ids, params = self.input_processor.from_media(inputs)
        else:
            ids = inputs["prompt_token_ids"]
            if given and given.mrope_position_ids_handle:
                both = mrope(given.mrope_position_ids_handle, given.mrope_position_deltas_handle)
                params = values.MultimodalParams(multimodal_data={"mrope_config": both})
        return values.PreprocessedInputs(prompt_token_ids=ids, multimodal_params=params)

    def shutdown(self):
        self.is_dead = True
        self.gate.release(100)
        self._worker.shutdown()

    def _check_health(self):
        return not self.is_dead

    def _submit(self, inputs, sampling, given=None, streaming=False, salt=None):
        require(not self.is_dead, "LLM is shutting down", RuntimeError)
        require(salt is None or (isinstance(salt, str) and salt), "a salt is a non-empty string")
        require(len((salt or "").encode()) <= 256, "cache_salt exceeds the maximum length")
        if not isinstance(inputs, values.PreprocessedInputs):
            inputs = self.preprocess(inputs, sampling, given)
        ids, kind = inputs.prompt_token_ids, given and given.request_type
        values.require_int32s("prompt_token_ids", ids)
        if kind == "generation_only" and self.kinds.SharedTensorContainer is PortableContainer:
            self._require_portable(ids, inputs.multimodal_params or values.MultimodalParams())
        is_whole = not self.args.enable_chunked_prefill and kind != "generation_only"
        if is_whole and len(ids) > self.args.max_num_tokens:
            raise RequestError("the prompt exceeds max_num_tokens")
        output = RequestOutput(ids, given)
        request = SimpleNamespace(
            ids=ids, sampling=sampling, given=given, kind=kind, streaming=streaming, salt=salt
        )
        request.output = output
        self.requests.append(request)
        # As if it had crossed to another process.
        params = copy.deepcopy(inputs.multimodal_params) or values.MultimodalParams()
        self._worker.submit(self._serve, request, params)
        return output

    def _require_portable(self, ids, params):
        sent = params.multimodal_data.get("mrope_config", {}).values()
        has_media = torch.isin(torch.tensor(ids), self.input_processor.get_mm_token_ids()).any()
        by_value = [each["method_key"] for each in sent] == [handles.BYTES] * 2
        needs_mrope = sent or (has_media and self._kind.has_mrope)
        require(by_value or not needs_mrope, "decode requires portable mRoPE")
        if has_media and self.args.kv_cache_config.enable_block_reuse:
            require(params.multimodal_input, "KV reuse requires cache identity")

    def _export(self, tensor):
        return handles.exported_from_device(tensor, self._is_in_process)

    def _export_mrope(self, data):
        config = data.get("mrope_config", {})
        return {f"{name}_handle": self._export(each.clone()) for name, each in config.items()}

    def _serve(self, request, params):
        try:
            last = self._admit(request, params)
        except Exception as error:
            last = RequestError(str(error))
        params.multimodal_data = None  # its views go before the caller hears
        request.output.responses.put(last)

    def _admit(self, request, params):
        if request.given:
            has_peer = self.args.cache_transceiver_config
            is_local = request.kind == "context_and_generation"
            require(is_local or (request.kind and has_peer), "kv_cache_transceiver is disabled")
        room = self.real_max_seq_len - len(request.ids)
        require(room > 0, self.too_long)
        request.sampling.bind()
        request.max_tokens = min(room, request.sampling.max_tokens)
        request.spans = params.multimodal_input
        params.to_tensor("multimodal_data")
        return self._run(request, params.multimodal_data)


class MultimodalEncoder(_Base):
    def __init__(self, model, max_num_tokens=16384, **kwargs):
        super().__init__(model, max_num_tokens=max_num_tokens, **kwargs)

    def generate_async(self, inputs, sampling_params=None):
        return self._submit(inputs, sampling_params or values.SamplingParams())

    def _run(self, request, data):
        self.gate.acquire()
        if "multimodal_embedding_lengths" not in data:
            return {"reason": "length"}  # it skips the request, silently
        rows = worker.encode(self._model, data)
        room = self.args.encoder_max_num_tokens or self.args.max_num_tokens
        require(4 * len(rows) <= room, "the tower's workspace overflowed")
        views = rows.split(data["multimodal_embedding_lengths"])
        hashes = request.spans and request.spans.multimodal_hashes
        params = self.kinds.DisaggregatedParams(
            multimodal_embedding_handles=list(map(self._export, views)),
            multimodal_hashes=hashes,
            **self._export_mrope(data),
        )
        if self.kinds.is_fixed:  # it fills in parameters that it already has, with no defaults
            params.multimodal_hashes = hashes
        return {"reason": "length", "params": params}


class LLM(_Base):
    def __init__(self, model, **kwargs):
        super().__init__(model, **kwargs)
        self.has_tower = os.environ.get("TLLM_MULTIMODAL_DISAGGREGATED") != "1"
        self._cache, config = {}, self.args.kv_cache_config
        # The worker's loader changes its own copy of the arguments, and not the caller's.
        layers = getattr(self._model.config.text_config, "layer_types", None) or ()
        interval = config.mamba_state_config.get("periodic_snapshot_interval", 0)
        self._reuse_step = interval if "linear_attention" in layers else 1
        self._reuses = config.enable_block_reuse and self._reuse_step > 0

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        *,
        streaming=False,
        disaggregated_params=None,
        cache_salt=None,
    ):
        sampling = sampling_params or values.SamplingParams()
        if disaggregated_params and disaggregated_params.request_type == "context_only":
            sampling.max_tokens = 1
        return self._submit(inputs, sampling, disaggregated_params, streaming, cache_salt)

    def _run(self, request, data):
        if data or request.spans:
            require(self.has_tower or not self._kind.needs_tower, "it cannot be disaggregated yet")
        if data.keys() & {"image", "video"}:
            require(self.has_tower, "raw media needs a vision tower")
            rows = worker.encode(self._model, data)
            data["multimodal_embedding"] = list(rows.split(data["multimodal_embedding_lengths"]))
        tokens, cached, step = [], 0, self._reuse_step
        if request.kind == "generation_only":
            require(request.given.opaque_state == b"peer", "the context's state was not passed on")
            states = TRANSFERS.pop(request.given.disagg_request_id)
            tokens = [(token, None) for token in request.given.first_gen_tokens]
            step = self.args.kv_cache_config.tokens_per_block  # what it holds is not transferred
        else:
            states = worker.prompt_states(self._model, request.ids, data)
        if self._reuses:
            known = request.ids, request.spans, request.salt
            cached, store = worker.reuse(self._cache, states, *known, step)
        if request.kind != "generation_only":
            self._prefill(request, states, data, cached)
        if self._reuses:
            store()
        last = self._decode(request, states, tokens, worker.delta_of(data), cached)
        if request.kind == "context_only":
            TRANSFERS[request.given.disagg_request_id] = states
            for _ in request.chunks:
                mrope_handles = self._export_mrope(data)  # only the last chunk's are returned
            last["params"] = replace(
                request.given,
                first_gen_tokens=[token for token, _ in tokens],
                first_gen_log_probs=[object()],
                ctx_request_id=len(self.requests),
                opaque_state=b"peer",
                multimodal_embedding_handles=None,
                **mrope_handles,
            )
        return last

    def _prefill(self, request, states, data, cached):
        ids = request.ids
        takes_row = torch.isin(torch.tensor(ids), self.input_processor.get_mm_token_ids())
        starts = range(cached, len(ids), self.args.max_num_tokens)
        request.chunks = list(pairwise([*starts, len(ids)]))
        for start, stop in request.chunks:
            worker.fuse_rows(states, data, takes_row, start, stop)

    def _decode(self, request, states, tokens, delta, cached):
        sampling, sent = request.sampling, 0
        ends = torch.tensor(self._model.generation_config.eos_token_id).view(-1).tolist()
        sampler = Sampler(self, request, ends)
        while True:
            self.gate.acquire()
            require(not self.is_dead, "the worker has died")
            if request.output.aborted():
                return {"reason": "cancelled"}
            if tokens:
                # In older source, the deltas of the other requests in its batch would shift.
                needs_delta = self._kind.has_mrope and not self.kinds.is_fixed
                require(delta is not None or not needs_delta, "a request decodes with no delta")
                position = len(states) + (delta or 0)
                states.append(worker.state_of(self._model, tokens[-1][0], position))
            logits = worker.next_logits(self._model, states)
            token, logprobs = sampler.draw(logits, [token for token, _ in tokens])
            tokens.append((token, logprobs))
            reason = None
            if token == sampler.end_id:
                reason = "stop"
            elif len(tokens) >= request.max_tokens:  # even at a stop word
                reason = "length"
            elif token in sampler.stop_words:
                reason = "stop"
                if not sampling.include_stop_str_in_output:
                    tokens.pop()
            response = {"tokens": tokens[sent:], "cached": cached}
            if reason:
                return response | {"reason": reason}
            if request.streaming and len(tokens) % self.args.stream_interval == 0:
                request.output.responses.put(response)
                sent = len(tokens)
