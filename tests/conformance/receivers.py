"""Prefill services as a third party might write them, from the schema and nothing else of ours."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.rpc import error_details_pb2, status_pb2

from mmhandoff.v1 import prefill_pb2, prefill_pb2_grpc

FEATURES = ["audio", "gridless", "frame_labels", "plain_pruning", "uncuttable_runs"]
QWEN3_VL = {
    "family": "qwen3_vl",
    "vision_digest": "1",
    "tokenizer_digest": "2",
    "processor_digest": "3",
    "position_scheme": "mrope",
    "hidden_size": 8,
    "deepstack_levels": 3,
    "dtype": "bfloat16",
    "format": {
        "vocab_size": 151_936,
        "image_pad_id": 151_655,
        "video_pad_id": 151_656,
        "spatial_merge_size": 2,
        "timestamps_in_prompt": True,
        "group_start_ids": [151_652],
        "group_end_ids": [151_653],
    },
}


def bounds_only(handoff):
    """All that it takes never to read past the end of an array."""
    count = len(handoff.token_ids)
    if handoff.mrope.positions.shape[-1:] < [count]:
        return "mrope.length_mismatch"
    for item in handoff.items:
        if any(run.offset + run.length > count for run in item.runs):
            return "runs.out_of_bounds"
        if item.rows.shape[0] < sum(run.length for run in item.runs):
            return "rows.count_mismatch"
    return None


class Receiver(prefill_pb2_grpc.PrefillServiceServicer):
    """`check` and `generate` give the rule under which that call refuses a handoff, or None."""

    def __init__(self, check, generate=None):
        self.check, self.generate = check, generate or check
        self.info = {"major": 1, "model": QWEN3_VL, "features": FEATURES}
        self.code = grpc.StatusCode.FAILED_PRECONDITION
        self.prompt_of = lambda handoff: handoff.token_ids

    def Info(self, request, context):
        return prefill_pb2.PrefillServiceInfoResponse(info=self.info)

    def Check(self, request, context):
        self._refuse(self.check(request.handoff), context)
        return prefill_pb2.CheckResponse()

    def Generate(self, request, context):
        self._refuse(self.generate(request.handoff), context)
        finish = {"reason": "length", "prompt_tokens": len(self.prompt_of(request.handoff))}
        yield prefill_pb2.GenerateResponse(token_ids=[1], logprobs=[-1], finish=finish)

    def _refuse(self, rule, context):
        if rule:
            status = status_pb2.Status(code=self.code.value[0], message=rule)
            status.details.add().Pack(error_details_pb2.ErrorInfo(reason=rule, domain="mmhandoff"))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(self.code, rule)


@contextmanager
def serving(receiver):
    server = grpc.server(ThreadPoolExecutor(1))
    prefill_pb2_grpc.add_PrefillServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
