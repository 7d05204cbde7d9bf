import os

import pytest

from mmhandoff.media.track import Track

# The AV1 encoder prints a page of settings otherwise.
os.environ.setdefault("SVT_LOG", "1")


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the packets that are given to a decoder."""
    fed = []
    decode = Track.decode

    def spy(self, number, packet):
        fed.append(number)
        return decode(self, number, packet)

    monkeypatch.setattr(Track, "decode", spy)
    return fed
