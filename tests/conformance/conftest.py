import numpy as np
import pytest

from mmhandoff.core import CheckedHandoff


@pytest.fixture
def counts_on(monkeypatch):
    """Plants the chunk-boundary fault: a window that begins on a pad takes its pads for text."""
    window = CheckedHandoff.window

    def faulty(self, start, stop, **padding):
        found = window(self, start, stop, **padding)
        if found.media_mask[:1].any():
            found.positions[...] = found.positions[..., :1] + np.arange(len(found.token_ids))
        return found

    monkeypatch.setattr(CheckedHandoff, "window", faulty)


@pytest.fixture
def cuts_anywhere(monkeypatch):
    """Plants the uncuttable-run fault: chunks and prefix hits end wherever they fall."""
    monkeypatch.setattr(CheckedHandoff, "nearest_cuts", lambda self, index: (index, index))
