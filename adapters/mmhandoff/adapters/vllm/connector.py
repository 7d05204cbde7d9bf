"""An EC connector, by which rows go from an encoder straight to vLLM's workers.

The scheduler holds a request back until every worker has confirmed its leases and has all of its
rows. So no step can lack rows, and nothing is read from a cache under a key that is only claimed.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from vllm.distributed.ec_transfer import get_ec_transfer
from vllm.distributed.ec_transfer.ec_connector import base

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.vllm.calls import PARAMS_KEY
from mmhandoff.adapters.vllm.fetcher import Fetcher, Holding
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.tensor import Array
from mmhandoff.transport.intake import IntakeSettings

_log = logging.getLogger("mmhandoff.vllm")
_REMEMBERED = 1024


@dataclass
class Orders(base.ECConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to the workers. Fetches have numbers, since request ids can recur."""

    fetch: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    load: list[str] = field(default_factory=list)
    drop: list[int] = field(default_factory=list)


@dataclass
class Reports(base.ECConnectorWorkerMetadata):  # type: ignore[misc]
    """One entry for each worker and fetch: the identifiers that it holds, or None if it failed."""

    entries: list[tuple[int, list[str] | None]]

    def aggregate(self, other: Reports) -> Reports:
        return Reports(self.entries + other.entries)


@dataclass
class _Fetch:
    request_id: str
    num_awaited: int  # workers
    identifiers: list[str] | None = None  # once every worker has them


class HandoffConnector(base.ECConnectorBase):  # type: ignore[misc]
    """vLLM makes one in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        parallel = vllm_config.parallel_config
        # Only the first pipeline stage embeds.
        self._num_workers = parallel.world_size // parallel.pipeline_parallel_size
        self._serials = count()
        self._serial_of: dict[str, int] = {}
        self._fetches: dict[int, _Fetch] = {}
        self._holders: Counter[str] = Counter()
        self._failed: set[str] = set()
        self._orders = Orders()

        self._holdings: dict[int, Holding] = {}
        self._unreported: dict[int, object] = {}  # the ticket of each
        self._arrived: dict[int, dict[str, Array]] = {}
        self.failures: deque[tuple[object, list[str]]] = deque(maxlen=_REMEMBERED)
        self.waits: deque[tuple[object, Mapping[str, float]]] = deque(maxlen=_REMEMBERED)
        if role == base.ECConnectorRole.WORKER:
            settings = vllm_config.ec_transfer_config.ec_connector_extra_config
            self._fetcher = Fetcher(IntakeSettings(**settings))

    # In the scheduler

    def on_new_request(self, request: Any) -> None:
        params = request.ec_transfer_params
        order = params.get(PARAMS_KEY) if isinstance(params, Mapping) else None
        if isinstance(order, Mapping):
            serial = self._serial_of[request.request_id] = next(self._serials)
            self._fetches[serial] = _Fetch(request.request_id, self._num_workers)
            self._orders.fetch[serial] = order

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
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        reports = connector_output.ec_connector_worker_meta
        for serial, identifiers in reports.entries if reports else ():
            if (fetch := self._fetches.get(serial)) is None:  # aborted meanwhile
                continue
            if identifiers is None:
                self._failed.add(fetch.request_id)
                continue
            fetch.num_awaited -= 1
            if not fetch.num_awaited:
                fetch.identifiers = identifiers
                self._holders.update(identifiers)

    def take_unavailable_requests(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def request_finished(self, request: Any) -> tuple[bool, None]:
        if (serial := self._serial_of.pop(request.request_id, None)) is not None:
            self._holders -= Counter(self._fetches.pop(serial).identifiers)
            self._failed.discard(request.request_id)
            self._orders.drop.append(serial)
        return False, None

    def has_pending_push_work(self) -> bool:
        return bool(self._orders.drop)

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
        for serial in orders.drop:
            self._holdings.pop(serial).task.cancel()
            self._unreported.pop(serial, None)
            self._arrived.pop(serial, None)

    def build_connector_worker_meta(self) -> Reports | None:
        entries: list[tuple[int, list[str] | None]] = []
        for serial in [each for each in self._unreported if self._holdings[each].fetched.done()]:
            ticket = self._unreported.pop(serial)
            try:
                self._arrived[serial], waits = self._holdings[serial].fetched.result()
                self.waits.append((ticket, waits))
                entries.append((serial, list(self._arrived[serial])))
            except MMHandoffError as error:
                _log.warning("a request's rows could not be fetched: %s", error.rule)
                details = [type(error).__name__, error.rule, error.message, error.field]
                self.failures.append((ticket, details))
                entries.append((serial, None))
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

    def mmhandoff_waits(self, ticket: str) -> Mapping[str, float]:
        """How long a fetch waited for the vision tower, and for the transfer."""
        return next((waits for own, waits in get_ec_transfer().waits if own == ticket), {})
