"""An EC connector, by which rows go from an encoder straight to vLLM's workers.

The scheduler holds a request back until every worker has confirmed its leases and has all of its
rows. So no step can lack rows, and nothing is read from a cache under a key that is only claimed.

An order says what to fetch. It has a `handoff`, and a `ticket` by which to ask how that went. With
`num_requests`, the workers release the leases once so many requests have been given the rows.
"""

from __future__ import annotations

import json
import logging
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from vllm.distributed.ec_transfer import get_ec_transfer
from vllm.distributed.ec_transfer.ec_connector import base

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.vllm.calls import PARAMS_KEY
from mmhandoff.adapters.vllm.fetcher import Fetcher, Holding
from mmhandoff.adapters.vllm.plugin import ORDER
from mmhandoff.adapters.vllm.settings import Settings
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.tensor import Array

_log = logging.getLogger("mmhandoff.vllm")
_REMEMBERED = 1024
_IDLE_WAIT_SECONDS = 0.01  # the most by which that can delay a new request


@dataclass
class Orders(base.ECConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to the workers. Fetches have numbers, since request ids can recur."""

    fetch: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    load: list[str] = field(default_factory=list)
    release: list[int] = field(default_factory=list)
    drop: list[int] = field(default_factory=list)
    may_wait: bool = False  # for a fetch, since the engine has nothing else to do


@dataclass
class Reports(base.ECConnectorWorkerMetadata):  # type: ignore[misc]
    """One entry for each worker and fetch: the identifiers that it holds, or None if it failed."""

    entries: list[tuple[int, list[str] | None]]

    def aggregate(self, other: Reports) -> Reports:
        return Reports(self.entries + other.entries)


@dataclass
class _Fetch:
    """The choices of one HTTP request share one, and so one copy of the rows."""

    order: Mapping[str, Any]
    num_awaited: int  # workers
    request_ids: set[str] = field(default_factory=set)  # those that have not ended
    num_requests: int = 0  # ever
    identifiers: list[str] | None = None  # once every worker has them


class HandoffConnector(base.ECConnectorBase):  # type: ignore[misc]
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        parallel = vllm_config.parallel_config
        settings = Settings.of(vllm_config.ec_transfer_config)
        self._is_behind_http = bool(settings.encoder)
        # Only the first pipeline stage embeds.
        self._num_workers = parallel.world_size // parallel.pipeline_parallel_size
        # Otherwise an empty step can be one that waits for another stage, or another engine.
        self._steps_alone = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        self._serials = count()
        self._serial_of: dict[str, int] = {}
        self._shared: dict[str, int] = {}  # serials by ticket
        self._fetches: dict[int, _Fetch] = {}
        self._holders: Counter[str] = Counter()
        self._failed: set[str] = set()
        self._orders = Orders()

        self._holdings: dict[int, Holding] = {}
        self._unreported: dict[int, object] = {}  # the ticket of each
        self._arrived: dict[int, dict[str, Array]] = {}
        self._has_just_reported = False
        self.failures: deque[tuple[object, list[str]]] = deque(maxlen=_REMEMBERED)
        self.costs: deque[tuple[object, Mapping[str, Any]]] = deque(maxlen=_REMEMBERED)
        if role == base.ECConnectorRole.WORKER:
            self._fetcher = Fetcher(settings.intake)

    # In the scheduler

    def on_new_request(self, request: Any) -> None:
        if not isinstance(order := self._order_of(request), Mapping):
            return
        serial = next(self._serials)
        if self._is_behind_http:
            serial = self._shared.setdefault(order["ticket"], serial)
        if serial not in self._fetches:
            self._fetches[serial] = _Fetch(order, self._num_workers)
            self._orders.fetch[serial] = order
        self._serial_of[request.request_id] = serial
        self._fetches[serial].request_ids.add(request.request_id)
        self._fetches[serial].num_requests += 1
        self._release_if_served(serial)

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        serial = self._serial_of.get(request.request_id)
        return serial is None or self._fetches[serial].identifiers is not None

    def has_cache_item(self, identifier: str) -> bool:
        return identifier in self._holders

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        if self.has_cache_item(identifier := request.mm_features[index].identifier):
            self._orders.load.append(identifier)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        orders.may_wait = self._steps_alone and not scheduler_output.total_num_scheduled_tokens
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        reports = connector_output.ec_connector_worker_meta
        for serial, identifiers in reports.entries if reports else ():
            if (fetch := self._fetches.get(serial)) is None:  # aborted meanwhile
                continue
            if identifiers is None:
                self._failed |= fetch.request_ids
                self._stop_sharing(serial)
                continue
            fetch.num_awaited -= 1
            if not fetch.num_awaited:
                fetch.identifiers = identifiers
                self._holders.update(identifiers)
                self._release_if_served(serial)

    def take_unavailable_requests(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def request_finished(self, request: Any) -> tuple[bool, None]:
        if (serial := self._serial_of.pop(request.request_id, None)) is not None:
            self._failed.discard(request.request_id)
            self._fetches[serial].request_ids.remove(request.request_id)
            if not self._fetches[serial].request_ids:
                self._stop_sharing(serial)
                self._holders -= Counter(self._fetches.pop(serial).identifiers)
                self._orders.drop.append(serial)
        return False, None

    def has_pending_push_work(self) -> bool:
        return bool(self._orders.drop)

    def _order_of(self, request: Any) -> object:
        if not self._is_behind_http:
            params = request.ec_transfer_params
            return params.get(PARAMS_KEY) if isinstance(params, Mapping) else None
        # Any HTTP caller can set those parameters, but only the renderer writes an item's fields.
        first = request.mm_features[0].data if request.mm_features else None
        return json.loads(first[ORDER].data.numpy().tobytes()) if first and ORDER in first else None

    def _release_if_served(self, serial: int) -> None:
        fetch = self._fetches[serial]
        if fetch.identifiers and fetch.num_requests == fetch.order.get("num_requests"):
            self._orders.release.append(serial)

    def _stop_sharing(self, serial: int) -> None:
        if self._is_behind_http:
            ticket = self._fetches[serial].order["ticket"]
            if self._shared.get(ticket) == serial:
                del self._shared[ticket]

    # In a worker

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **_: Any) -> None:
        orders: Orders = self._get_connector_metadata()
        device = self._vllm_config.device_config.device
        for identifier in orders.load:
            rows = next(held[identifier] for held in self._arrived.values() if identifier in held)
            encoder_cache[identifier] = to_torch(rows).to(device, copy=True)
        for serial, order in orders.fetch.items():
            self._holdings[serial] = self._fetcher.hold(order.get("handoff", {}))
            self._unreported[serial] = order.get("ticket")
        served = (self._holdings[serial].fetched.result() for serial in orders.release)
        self._fetcher.release([lease for each in served for lease in each.leases])
        for serial in orders.drop:
            self._holdings.pop(serial).task.cancel()
            self._unreported.pop(serial, None)
            self._arrived.pop(serial, None)
        # Between steps, vLLM spins with the GIL that a fetch needs. But it may have scheduled this
        # step before it read the last report.
        if orders.may_wait and not self._has_just_reported:
            awaited = [self._holdings[serial].fetched for serial in self._unreported]
            wait(awaited, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def build_connector_worker_meta(self) -> Reports | None:
        entries: list[tuple[int, list[str] | None]] = []
        for serial in [each for each in self._unreported if self._holdings[each].fetched.done()]:
            ticket = self._unreported.pop(serial)
            try:
                self._arrived[serial], waits, num_bytes, _ = self._holdings[serial].fetched.result()
                self.costs.append((ticket, {"waits": waits, "bytes": num_bytes}))
                entries.append((serial, list(self._arrived[serial])))
            except MMHandoffError as error:
                _log.warning("a request's rows could not be fetched: %s", error.rule)
                details = [type(error).__name__, error.rule, error.message, error.field]
                self.failures.append((ticket, details))
                entries.append((serial, None))
        self._has_just_reported = bool(entries)
        return Reports(entries) if entries else None

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **_: Any) -> None:
        """A consumer saves nothing."""

    def shutdown(self) -> None:
        for holding in self._holdings.values():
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
        return next((cost for own, cost in get_ec_transfer().costs if own == ticket), None)
