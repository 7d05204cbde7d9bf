"""vLLM's scheduler, but a prefix hit never ends inside a run that is attended both ways."""

from __future__ import annotations

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class WholeRunScheduler(Scheduler):  # type: ignore[misc]
    def __new__(cls, vllm_config: Any, *_: Any, **__: Any) -> Any:
        """Picks the async scheduler if it is configured. Given a class, vLLM would not."""
        return object.__new__(_Async if vllm_config.scheduler_config.async_scheduling else cls)

    def _get_local_prefix_cache_hit(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> Any:
        """Shortens the hit until it ends outside every run.

        A hit is rounded down to a block, and that boundary may lie inside an earlier run.
        """
        while True:
            hit = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
            max_cache_hit_length = _start_of_run_around(hit[1], request)
            if max_cache_hit_length is None:
                return hit


class _Async(WholeRunScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def _start_of_run_around(cut: int, request: Any) -> int | None:
    for feature in request.mm_features or ():
        place = feature.mm_position
        if feature.modality != "audio" and place.offset < cut < place.offset + place.length:
            return int(place.offset)
    return None
