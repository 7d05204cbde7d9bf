"""Decides what the decode pool and the tower do next, for every request.

    jobs ─▶ the pool, a short turn for each request ─▶ pieces ─▶ the tower, in batches

The pool takes requests round robin. The tower uses fair queueing by patches, so a small request
goes first and a large one still gets its share. Each thread chooses the next work as it finishes,
under one lock, so the tower never waits for the event loop.
"""

from __future__ import annotations

import asyncio
import heapq
import logging
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mmhandoff.adapters.interface import Piece
from mmhandoff.core.errors import CallCancelledError, MMHandoffError
from mmhandoff.core.tensor import Array
from mmhandoff.server.encoder.failures import detached, miscount
from mmhandoff.server.metrics import Metrics
from mmhandoff.transport.threads import outlast

PIECES_PER_JOB = 3  # in memory at once: one in the tower, one waiting and one being decoded
_TURN_SECONDS = 0.01
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)

_log = logging.getLogger("mmhandoff.server")

_RunTower = Callable[[Sequence[Piece], Sequence[Array]], Sequence[Array]]


@dataclass(eq=False)
class Job:
    """Planning an item, or encoding it. `steps` is a `Planning`, or a plan's `pieces`."""

    steps: Generator[Any, None, Any]
    pixel_bytes: int = 0
    num_pieces: int = 0
    rows: Array = field(default_factory=lambda: np.empty(0))  # [grid steps, cells, width]
    accept: Callable[[int, Array], None] = lambda step, rows: None  # on the tower's thread
    runs_alone: bool = False
    is_brief: bool = False  # an image, or a clip of one piece

    # The rest is the scheduler's.
    result: Any = None
    error: MMHandoffError | None = None
    held_bytes: int = 0
    is_running: bool = False  # on the pool
    is_exhausted: bool = False
    num_decoded: int = 0  # pieces
    num_in_memory: int = 0
    next_step: int = 0
    last_tag: int = 0
    has_ended: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)  # the same, for the event loop
    context: Context = field(default_factory=copy_context)  # gives a log line its request id


@dataclass(eq=False)
class Turns:
    """One request's share of the pool and the tower."""

    jobs: dict[Job, float] = field(default_factory=dict)  # each with its place in the prompt
    waiting_patches: int = 0
    last_tag: int = 0


class _Waiting(NamedTuple):
    tag: int  # when it would end, in patches, if every request had a tower of its own
    arrival: int
    patches: int
    piece: Piece
    first_step: int
    job: Job
    request: Turns


class Scheduler:
    def __init__(
        self,
        run_tower: _RunTower,
        decode_threads: int,
        batch_patches: int,
        max_pixel_bytes: int,
        metrics: Metrics,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._run_tower = run_tower
        self._batch_patches = batch_patches
        self._pool = ThreadPoolExecutor(decode_threads, thread_name_prefix="decode")
        self._tower = ThreadPoolExecutor(1, thread_name_prefix="tower")
        self._lock = threading.Lock()
        self._idle_threads = decode_threads
        self._busy_since: float | None = None  # of the tower, while it has a batch
        self._busy_seconds = 0.0  # of the batches that have ended
        self._requests: dict[Turns, None] = {}  # whose turn is next comes first
        self._waiting: list[_Waiting] = []  # a heap
        self._arrivals = count()
        self._clock = 0  # the tag of the last piece that the tower took
        # By `Job.is_brief`. Each kind has half, so that long videos cannot keep images out.
        self._held_bytes = {False: 0, True: 0}
        self._half_budget = max_pixel_bytes // 2
        self._batch_sizes = metrics.histogram(
            "tower_batch_size", "Pieces in one run of the vision tower.", _BATCH_SIZES
        )
        metrics.total("tower_busy_seconds", "Time that the vision tower has worked.", self._worked)

    @property
    def pixel_bytes(self) -> int:
        return sum(self._held_bytes.values())

    def submit(self, jobs: Mapping[Job, float], request: Turns) -> None:
        """They run in prompt order, as prefill reads them. A shared job runs in any one's turn."""
        with self._lock:
            # A job that has begun stays in front, since the others may need the pixels it holds.
            order = sorted(
                {**request.jobs, **jobs}.items(), key=lambda each: (not each[0].held_bytes, each[1])
            )
            request.jobs = dict(order)
            self._requests.setdefault(request)
            self._dispatch()

    async def outcome(self, job: Job) -> Any:
        """Cancelling this stops the job. However it ends, no thread is using the job any more."""
        try:
            await job.ended.wait()
        except asyncio.CancelledError:
            with self._lock:
                self._stop(job, CallCancelledError("rpc.cancelled", "nobody wants this item"))
                self._dispatch()
            await outlast(asyncio.create_task(job.ended.wait()))
            raise
        if job.error:
            raise detached(job.error)
        return job.result

    def _worked(self) -> float:
        """With the batch in progress, or a long one would read as idleness and then as a spike."""
        with self._lock:  # a total that fell, however little, would read as a restart
            since = self._busy_since
            return self._busy_seconds + (0 if since is None else time.monotonic() - since)

    # On the pool's threads and the tower's.

    def _take_turn(self, job: Job, request: Turns) -> None:
        turn_ends, is_exhausted = time.monotonic() + _TURN_SECONDS, False
        try:
            while not job.error and self._step(job, request) and time.monotonic() < turn_ends:
                pass
        except StopIteration as stop:
            job.result, is_exhausted = stop.value, True
            if job.next_step < len(job.rows):
                self._fail(job, miscount(f"{job.next_step} steps of {len(job.rows)}"))
        except BaseException as error:  # a panic in Rust is no Exception
            self._fail(job, error)
        if job.error:
            try:
                job.steps.close()
            except BaseException as error:
                self._fail(job, error)
            is_exhausted = True
        with self._lock:
            self._idle_threads += 1
            job.is_running, job.is_exhausted = False, is_exhausted
            self._settle(job)
            self._dispatch()

    def _step(self, job: Job, request: Turns) -> bool:
        """Whether the job may go on."""
        if (step := next(job.steps)) is None:
            return True
        with self._lock:
            if isinstance(step, int):
                self._hold(job, 0)
                job.pixel_bytes = step
                return False
            if not job.error:
                self._enqueue(step, job, request)
                self._dispatch()
            return self._is_wanted(job, request)

    def _run_batch(self, batch: list[_Waiting], began: float) -> None:
        self._run(batch)
        jobs = [each.job for each in batch]
        batch.clear()  # and with it the pixels
        with self._lock:
            self._busy_seconds += time.monotonic() - began
            self._busy_since = None
            for job in jobs:
                job.num_in_memory -= 1
                self._settle(job)
            self._dispatch()

    def _run(self, batch: list[_Waiting]) -> None:
        if not (batch := [each for each in batch if not each.job.error]):
            return
        self._batch_sizes.observe(len(batch))
        try:
            rows = self._run_tower([each.piece for each in batch], list(map(_rows_of, batch)))
            written = list(zip(batch, rows, strict=True))
        except BaseException as error:
            if len(batch) == 1:
                self._fail(batch[0].job, error)
                return
            _log.warning("a batch raised %s, so its pieces run alone", type(error).__name__)
        else:
            for each, own in written:
                try:
                    if not each.job.error:
                        each.job.accept(each.first_step, own)
                except Exception as error:
                    self._fail(each.job, error)
            return
        for each in batch:  # out here, since the error's traceback held the batch's memory
            self._run([each])

    def _fail(self, job: Job, error: BaseException) -> None:
        typed = job.context.copy().run(detached, error)
        with self._lock:
            self._stop(job, typed)

    # Under the lock.

    def _dispatch(self) -> None:
        if self._busy_since is None and self._waiting:
            self._busy_since = time.monotonic()
            self._tower.submit(self._run_batch, self._next_batch(), self._busy_since)
        while self._idle_threads > 0 and (turn := self._next_turn()):
            self._begin_turn(*turn)

    def _next_batch(self) -> list[_Waiting]:
        """Whatever is waiting and fits. An idle tower never waits for more."""
        batch = [heapq.heappop(self._waiting)]
        room = 0 if batch[0].job.runs_alone else self._batch_patches - batch[0].patches
        while self._waiting and self._waiting[0].patches <= room:
            if self._waiting[0].job.runs_alone:
                break
            batch.append(heapq.heappop(self._waiting))
            room -= batch[-1].patches
        for each in batch:
            each.request.waiting_patches -= each.patches
        self._clock = batch[-1].tag
        return batch

    def _next_turn(self) -> tuple[Job, Turns] | None:
        full: set[bool] = set()  # a job that waits for pixels is not passed by later ones
        for request in list(self._requests):
            while request.jobs and (first := next(iter(request.jobs))).is_exhausted:
                del request.jobs[first]
            if not request.jobs:
                del self._requests[request]
            # Images are decoded side by side, but nothing overtakes a video.
            ahead = (job for job in request.jobs if not job.is_exhausted)
            job = next((job for job in ahead if not (job.is_running and job.is_brief)), None)
            if job and not job.is_running and self._is_wanted(job, request):
                if self._admit(job, full):
                    self._requests[request] = self._requests.pop(request)
                    return job, request
                full.add(job.is_brief)
        return None

    def _is_wanted(self, job: Job, request: Turns) -> bool:
        """Decoding stays one batch ahead of the tower. After its last piece, a job only checks."""
        is_ahead = request.waiting_patches >= self._batch_patches
        is_ahead |= job.num_in_memory >= PIECES_PER_JOB
        return job.num_decoded >= job.num_pieces or not is_ahead

    def _admit(self, job: Job, full: set[bool]) -> bool:
        """A job takes all its memory at once. One that is too large runs with no other."""
        if job.held_bytes < job.pixel_bytes:
            held = self._held_bytes[job.is_brief]
            if job.is_brief in full or (held and held + job.pixel_bytes > self._half_budget):
                return False
            self._hold(job, job.pixel_bytes)
        return True

    def _hold(self, job: Job, num_bytes: int) -> None:
        self._held_bytes[job.is_brief] += num_bytes - job.held_bytes
        job.held_bytes = num_bytes

    def _begin_turn(self, job: Job, request: Turns) -> None:
        self._idle_threads -= 1
        job.is_running = True
        self._pool.submit(self._take_turn, job, request)

    def _enqueue(self, piece: Piece, job: Job, request: Turns) -> None:
        if job.next_step + piece.grid.t > len(job.rows):
            raise miscount(f"more than {len(job.rows)} steps")
        patches = piece.grid.t * piece.grid.h * piece.grid.w
        tag = max(self._clock, request.last_tag, job.last_tag) + patches
        waiting = _Waiting(tag, next(self._arrivals), patches, piece, job.next_step, job, request)
        heapq.heappush(self._waiting, waiting)
        request.last_tag = job.last_tag = tag
        request.waiting_patches += patches
        job.next_step += piece.grid.t
        job.num_decoded += 1
        job.num_in_memory += 1

    def _stop(self, job: Job, error: MMHandoffError) -> None:
        job.error = job.error or error
        for each in self._waiting:
            if each.job is job:
                each.request.waiting_patches -= each.patches
                job.num_in_memory -= 1
        self._waiting = sorted(each for each in self._waiting if each.job is not job)
        self._settle(job)

    def _settle(self, job: Job) -> None:
        if job.is_running or job.has_ended:
            return
        if job.error and not job.is_exhausted:
            self._begin_turn(job, Turns())  # to close it, which may take a while
        elif job.is_exhausted and not job.num_in_memory:
            self._hold(job, 0)
            job.has_ended = True
            self._loop.call_soon_threadsafe(job.ended.set)


def _rows_of(waiting: _Waiting) -> Array:
    steps = waiting.job.rows[waiting.first_step : waiting.first_step + waiting.piece.grid.t]
    return steps.reshape(-1, steps.shape[-1])
