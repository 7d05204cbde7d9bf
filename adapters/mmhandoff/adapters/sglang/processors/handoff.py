"""SGLang's own processor for each architecture, extended to pass a handoff through untouched."""

from __future__ import annotations

from typing import Any

from sglang.srt.managers.multimodal_processor import PROCESSOR_MAPPING

from mmhandoff.adapters.sglang.inputs import Deferred, in_place_of_media


class TakesHandoffs:
    async def process_mm_data_async(self, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.get("request_obj")
        if deferred := in_place_of_media(request, Deferred):
            return await deferred.make(request)
        return await super().process_mm_data_async(*args, **kwargs)  # type: ignore[misc]


# SGLang has registered its own by now, and looks for classes among this module's names.
for _stock in set(PROCESSOR_MAPPING.values()):
    _name = f"Handoff{_stock.__name__}"
    _models = [model for model, kind in PROCESSOR_MAPPING.items() if kind is _stock]
    globals()[_name] = type(
        _name, (TakesHandoffs, _stock), {"models": _models, "__module__": __name__}
    )
