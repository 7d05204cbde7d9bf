"""An encoder-cache (EC) connector, by which rows go from an encoder straight to vLLM's workers.

The scheduler tells the workers the first row of each item that a request needs. The workers fetch
from there, and report what has arrived. The scheduler runs the request only as far as every worker
has its rows, so no step can lack one. A worker reports nothing until the encoder has confirmed all
of the request's leases, so no cache is read under a key that a caller merely claims.

Each request comes with an order: a dict with the `handoff` to fetch, and a `ticket` by which the
front end can later ask how the fetch went. If the order also has `num_requests`, the workers
release the leases once that many requests have arrived and every row has been fetched.
"""

from __future__ import annotations

import json
import logging
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from vllm.distributed.ec_transfer import get_ec_transfer
from vllm.distributed.ec_transfer.ec_connector import base
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.bus import copy_rows
from mmhandoff.adapters.vllm.calls import PARAMS_KEY
from mmhandoff.adapters.vllm.fetcher import Arrival, Fetcher, Holding
from mmhandoff.adapters.vllm.plugin import ORDER
from mmhandoff.adapters.vllm.stretches import Stretch
from mmhandoff.adapters.vllm.target import connector_settings

_log = logging.getLogger("mmhandoff.vllm")
_REMEMBERED = 1024  # fetches that the front end can still ask about
_IDLE_WAIT_SECONDS = 0.01  # an idle worker's wait for rows, which can delay a new request


@dataclass
class Orders(base.ECConnectorMetadata):  # type: ignore[misc]
    """One step's message from the scheduler to the workers.

    A fetch is named by a serial number, since request ids can be reused.
    """

    fetch: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    want: dict[int, dict[str, int]] = field(default_factory=dict)  # the first row of each item
    load: list[tuple[int, Stretch, range]] = field(default_factory=list)  # rows within the stretch
    release: list[int] = field(default_factory=list)
    drop: list[int] = field(default_factory=list)
    may_wait: bool = False  # the engine is idle, so a worker may block until rows arrive


@dataclass
class Reports(base.ECConnectorWorkerMetadata):  # type: ignore[misc]
    """One step's message from the workers to the scheduler.

    Each entry has a worker's name, a fetch's serial, and what has arrived, or None if the fetch
    failed.
    """

    entries: list[tuple[str, int, Arrival | None]]

    def aggregate(self, other: Reports) -> Reports:
        return Reports(self.entries + other.entries)


@dataclass
class _Fetch:
    """The scheduler's view of one order. The `n` choices of one HTTP request share a fetch."""

    serial: int
    order: Mapping[str, Any]
    num_workers: int
    num_rows: dict[str, int]  # by item hash
    wanted: dict[str, int] = field(default_factory=dict)  # each item's first row; it never rises
    arrived: dict[str, dict[str, range]] = field(default_factory=dict)  # by item, then worker
    request_ids: set[str] = field(default_factory=set)  # those that have not ended
    num_requests: int = 0  # including those that have ended
    is_released: bool = False

    def has(self, item: str, start: int, stop: int) -> bool:
        arrived = self.arrived.get(item, {}).values()
        return len(arrived) == self.num_workers and all(
            rows.start <= start and stop <= rows.stop for rows in arrived
        )

    def is_ready(self, stretch: Stretch) -> bool:
        return self.has(stretch.item, self.wanted[stretch.item], stretch.rows.stop)


class _Input(NamedTuple):
    stretch: Stretch
    place: Any  # vLLM's PlaceholderRange

    def rows_at(self, start: int, stop: int) -> range:
        """The rows within prompt tokens [start, stop), counted from the stretch's first row."""
        ends = (min(max(each - self.place.offset, 0), self.place.length) for each in (start, stop))
        return range(*self.place.get_embeds_indices_in_range(*ends))


class _Request(NamedTuple):
    request: Any
    fetch: _Fetch
    inputs: dict[int, _Input]  # the leased ones, by vLLM's index


class GatedCache(EncoderCacheManager):  # type: ignore[misc]
    """vLLM's encoder cache manager, but it has no room for an input whose rows have not arrived.

    The scheduler then ends the step before that input. A connector has no other way to ask for
    that.
    """

    has_rows: Callable[[Any, int], bool]

    def check_and_update_cache(self, request: Any, input_id: int) -> bool:
        """An entry alone is not a hit, since it holds only the rows that earlier steps read."""
        is_hit: bool = self.has_rows(request, input_id) and super().check_and_update_cache(
            request, input_id
        )
        return is_hit

    def can_allocate(self, request: Any, input_id: int, *budgets: int) -> bool:
        return self.has_rows(request, input_id) and super().can_allocate(
            request, input_id, *budgets
        )


class HandoffConnector(base.ECConnectorBase):  # type: ignore[misc]
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        parallel, manager = vllm_config.parallel_config, vllm_config.ec_manager_config
        settings = connector_settings(vllm_config.ec_transfer_config)
        self._is_behind_http = bool(settings.encoder)
        # Only the first pipeline stage embeds.
        self._num_workers = parallel.world_size // parallel.pipeline_parallel_size
        # With more stages or replicas, an empty step does not mean that the engine is idle.
        self._steps_alone = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        self._lookahead: int = vllm_config.num_prefill_lookahead_tokens  # read ahead by a drafter

        # The scheduler's state
        self._serials = count()
        self._requests: dict[str, _Request] = {}
        self._shared: dict[str, int] = {}  # serials by ticket
        self._fetches: dict[int, _Fetch] = {}
        self._failed: set[str] = set()
        self._orders = Orders()

        # A worker's state
        self._name = uuid.uuid4().hex
        self._holdings: dict[int, tuple[object, Holding]] = {}  # each with its ticket
        self._has_just_reported = False
        self.failures: deque[tuple[object, list[str]]] = deque(maxlen=_REMEMBERED)
        self.latest: deque[tuple[object, Holding]] = deque(maxlen=_REMEMBERED)
        if role == base.ECConnectorRole.WORKER:
            self._fetcher = Fetcher(settings.intake, leases_last=self._is_behind_http)
        elif manager.encoder_cache_manager_cls is None:  # read once the connector has been made
            manager.encoder_cache_manager_cls = f"{__name__}.{GatedCache.__name__}"

    # In the scheduler

    def bind_encoder_cache_query(self, query: Any) -> None:
        self._cached_rows = query
        self._is_gated = isinstance(query.__self__, GatedCache)
        if self._is_gated:
            query.__self__.has_rows = self._has_rows
        else:
            _log.warning("with another encoder cache manager, a request waits for all of its rows")

    def on_new_request(self, request: Any) -> None:
        inputs = {
            index: _Input(stretch, feature.mm_position)
            for index, feature in enumerate(request.mm_features or ())
            if (stretch := Stretch.named(feature.identifier))
        }
        if not inputs:
            return
        if not isinstance(order := self._order_of(request), Mapping):
            _log.warning("a prompt with leased rows came without its sampling parameters")
            self._failed.add(request.request_id)
            return
        serial = next(self._serials)
        if self._is_behind_http:
            serial = self._shared.setdefault(order["ticket"], serial)
        if serial not in self._fetches:
            num_rows = {stretch.item: stretch.rows.stop for stretch, _ in inputs.values()}
            self._fetches[serial] = _Fetch(serial, order, self._num_workers, num_rows)
            self._orders.fetch[serial] = order
        fetch = self._fetches[serial]
        self._requests[request.request_id] = _Request(request, fetch, inputs)
        fetch.request_ids.add(request.request_id)
        fetch.num_requests += 1
        self._release_if_served(fetch)

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        """Whether the request may be scheduled. This also tells the workers which rows it needs.

        vLLM asks before every step, and a waiting request's prefix hit may have changed meanwhile.
        """
        if request.request_id in self._failed:
            return False
        if (own := self._requests.get(request.request_id)) is None:
            return True
        if request.num_computed_tokens >= request.num_prompt_tokens:
            return True
        # A request's prefix hit is fixed when it starts, but grows while it waits if an earlier
        # request is computing the same item. So it waits for the first rows that it needs, and
        # after a hit for those in the next block too, though it could run the text before them.
        has_hit = request.num_computed_tokens < num_computed_tokens
        horizon = num_computed_tokens + self._vllm_config.cache_config.block_size if has_hit else 0
        first_rows, awaited, is_covered = dict(own.fetch.num_rows), [], True
        for each in own.inputs.values():
            item, rows = each.stretch
            if is_covered or each.place.offset < horizon or not self._is_gated:
                awaited.append(each.stretch)
            if ahead := each.rows_at(num_computed_tokens, request.num_prompt_tokens):
                first_rows[item], is_covered = min(first_rows[item], rows[ahead.start]), False
        self._want(own.fetch, first_rows)
        is_ready = all(map(own.fetch.is_ready, awaited))
        self._orders.may_wait |= not is_ready
        return is_ready

    def has_cache_item(self, identifier: str) -> bool:
        return Stretch.named(identifier) is not None

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        """Each step loads the rows that it reads, whichever step made the entry."""

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        orders.may_wait &= self._steps_alone and not scheduler_output.total_num_scheduled_tokens
        for request_id, num_tokens in scheduler_output.num_scheduled_tokens.items():
            own = self._requests.get(request_id)
            if own and (start := own.request.num_computed_tokens) < own.request.num_prompt_tokens:
                orders.load += [
                    (own.fetch.serial, each.stretch, rows)
                    for index, each in own.inputs.items()
                    if (rows := each.rows_at(start, start + num_tokens + self._lookahead))
                    and self._cached_rows(own.request, index) is not None
                ]
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        reports = connector_output.ec_connector_worker_meta
        for worker, serial, arrival in reports.entries if reports else ():
            if (fetch := self._fetches.get(serial)) is None:  # aborted meanwhile
                continue
            if arrival is None:
                self._failed |= fetch.request_ids
                self._stop_sharing(fetch)
            else:
                fetch.arrived.setdefault(arrival.item, {})[worker] = arrival.rows
                self._release_if_served(fetch)

    def take_unavailable_requests(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def request_finished(self, request: Any) -> tuple[bool, None]:
        self._failed.discard(request.request_id)
        if own := self._requests.pop(request.request_id, None):
            own.fetch.request_ids.remove(request.request_id)
            if not own.fetch.request_ids:
                self._stop_sharing(own.fetch)
                del self._fetches[own.fetch.serial]
                self._orders.drop.append(own.fetch.serial)
        return False, None

    def has_pending_push_work(self) -> bool:
        return bool(self._orders.drop)

    def _has_rows(self, request: Any, index: int) -> bool:
        if (own := self._requests.get(request.request_id)) and index in own.inputs:
            return own.fetch.is_ready(own.inputs[index].stretch)
        if is_unordered := self.has_cache_item(request.mm_features[index].identifier):
            self._failed.add(request.request_id)  # a streaming session added it without an order
        return not is_unordered

    def _want(self, fetch: _Fetch, first_rows: Mapping[str, int]) -> None:
        for item, row in first_rows.items():
            if item not in fetch.wanted or row < fetch.wanted[item]:
                fetch.wanted[item] = self._orders.want.setdefault(fetch.serial, {})[item] = row

    def _order_of(self, request: Any) -> object:
        if not self._is_behind_http:
            params = request.ec_transfer_params
            return params.get(PARAMS_KEY) if isinstance(params, Mapping) else None
        # Any HTTP caller can set those parameters, but only the renderer writes an item's fields.
        first = request.mm_features[0].data
        return json.loads(first[ORDER].data.numpy().tobytes()) if first and ORDER in first else None

    def _release_if_served(self, fetch: _Fetch) -> None:
        if fetch.is_released or fetch.num_requests != fetch.order.get("num_requests"):
            return
        if all(fetch.has(item, 0, num_rows) for item, num_rows in fetch.num_rows.items()):
            fetch.is_released = True
            self._orders.release.append(fetch.serial)

    def _stop_sharing(self, fetch: _Fetch) -> None:
        if self._is_behind_http and self._shared.get(fetch.order["ticket"]) == fetch.serial:
            del self._shared[fetch.order["ticket"]]

    # In a worker

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **_: Any) -> None:
        orders: Orders = self._get_connector_metadata()
        device = self._vllm_config.device_config.device
        for serial, stretch, rows in orders.load:
            copy = self._holdings[serial][1].copies[stretch.item]
            source = to_torch(copy.rows[stretch.rows.start : stretch.rows.stop])
            if (name := stretch.identifier) not in encoder_cache:
                encoder_cache[name] = torch.empty_like(source, device=device)
            copy_rows(encoder_cache[name][rows.start : rows.stop], source[rows.start : rows.stop])
        for serial, order in orders.fetch.items():
            holding = self._fetcher.hold(serial, order.get("handoff", {}))
            self._holdings[serial] = order.get("ticket"), holding
            self.latest.append(self._holdings[serial])
        for serial, first_rows in orders.want.items():
            self._fetcher.want(self._holdings[serial][1], first_rows)
        served = (self._holdings[serial][1] for serial in orders.release)
        self._fetcher.release([lease for each in served for lease in each.leases])
        for serial in orders.drop:
            (holding := self._holdings.pop(serial)[1]).task.cancel()
            del holding.task  # or `latest` would keep the task's frames, and so the handoff
        # Between steps vLLM spins, holding the GIL that a fetch needs, so an idle worker waits
        # here. It does not wait just after a report, which the scheduler may not have read yet.
        if orders.may_wait and not self._has_just_reported:
            self._fetcher.wait_for_news(_IDLE_WAIT_SECONDS)

    def build_connector_worker_meta(self) -> Reports | None:
        entries: list[tuple[str, int, Arrival | None]] = []
        for serial, news in self._fetcher.take_news():
            if serial not in self._holdings:
                continue
            if not isinstance(news, Arrival):
                _log.warning("a request's rows could not be fetched: %s", news.rule)
                details = [type(news).__name__, news.rule, news.message, news.field]
                self.failures.append((self._holdings[serial][0], details))
            entries.append((self._name, serial, news if isinstance(news, Arrival) else None))
        self._has_just_reported = bool(entries)
        return Reports(entries) if entries else None

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **_: Any) -> None:
        """A consumer saves nothing."""

    def reset(self) -> None:
        if self.role == base.ECConnectorRole.WORKER:
            self._fetcher.clear_cache()

    def shutdown(self) -> None:
        for _, holding in self._holdings.values():
            holding.task.cancel()
        if self.role == base.ECConnectorRole.WORKER:
            self._fetcher.close()


class WorkerExtension:
    """vLLM mixes this into its workers, where `collective_rpc` can call it."""

    def mmhandoff_failure(self, ticket: str) -> list[str] | None:
        """The class name, rule, message and field of the error that ended a fetch."""
        return next((details for own, details in get_ec_transfer().failures if own == ticket), None)

    def mmhandoff_cost(self, ticket: str) -> Mapping[str, Any] | None:
        """The bytes of a fetch, and how long it waited for the vision tower and the transfer."""
        for own, holding in get_ec_transfer().latest:
            if own == ticket:
                return {"waits": dict(holding.waits), "bytes": sum(holding.fetched_bytes.values())}
        return None
