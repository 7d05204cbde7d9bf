import torch
from hypothesis import given
from hypothesis import strategies as st

from mmhandoff.adapters.transformers.prefix_cache import PrefixCache

TOKEN_BYTES = 256 + 8


def prompt(text):
    keys = [text[: index + 1].encode() for index in range(len(text))]
    return keys, [torch.tensor([hash(key) for key in keys]).view(1, -1, 1)]


def hit(cache, text):
    keys, [state] = prompt(text)
    found = cache.find(keys)
    length = found[0].shape[1] if found else 0
    assert not found or torch.equal(found[0], state[:, :length])
    return length


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    cache = PrefixCache(1100 * TOKEN_BYTES)
    cache.add(*prompt("a" * 512))
    cache.add(*prompt("b" * 512))
    assert hit(cache, "a" * 600) == 512
    cache.add(*prompt("c" * 200))
    assert [hit(cache, letter * 600) for letter in "abc"] == [512, 256, 200]


def test_a_shared_prefix_is_stored_once():
    cache = PrefixCache(1 << 20)
    cache.add(*prompt("shared one"))
    cache.add(*prompt("shared two"))
    assert cache.num_bytes == 13 * TOKEN_BYTES
    assert [hit(cache, text) for text in ("shared one", "shared tree", "shy")] == [10, 8, 2]


def test_prompts_may_part_anywhere_in_any_segment():
    cache = PrefixCache(1 << 20)
    lengths = [700, 1, 255, 256, 257, 511, 512, 699]
    for length in lengths:
        cache.add(*prompt("a" * length + "b" * 300))
    assert cache.num_bytes == (700 + 300 * len(lengths)) * TOKEN_BYTES
    for length in lengths:
        assert hit(cache, "a" * length + "c") == length
        assert hit(cache, "a" * length + "b" * 280 + "c") == length + 280


@given(st.integers(0, 30), st.lists(st.text("ab", min_size=1, max_size=12), max_size=30))
def test_any_history_stays_within_the_budget_and_returns_the_right_states(room, texts):
    cache = PrefixCache(room * TOKEN_BYTES)
    for text in texts:
        hit(cache, text[::-1])
        cache.add(*prompt(text))
        held = [key for segment in cache._segments.values() for key in segment.keys]
        assert len(set(held)) * TOKEN_BYTES == cache.num_bytes <= room * TOKEN_BYTES
        assert hit(cache, text) == len(text) or cache.num_bytes == room * TOKEN_BYTES
