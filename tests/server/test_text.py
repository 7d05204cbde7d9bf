from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from mmhandoff.server.prefill.text import TextStream, Vocabulary
from tests.support.tiny_models import small_vocabulary

TOKENIZER = small_vocabulary()
TEXT = st.text("ab é🙂", max_size=12)


def streamed(token_ids, stop=(), min_tokens=0):
    stream, pieces = TextStream(TOKENIZER, stop, (), min_tokens), []
    for token_id in token_ids:
        pieces.append(stream.push(token_id))
        if stream.has_stopped:
            break
    return [*pieces, stream.flush()]


@given(st.lists(st.integers(0, TOKENIZER.get_vocab_size() + 2)))
def test_the_pieces_of_any_tokens_join_to_their_decoding(token_ids):
    assert "".join(streamed(token_ids)) == TOKENIZER.decode(token_ids)


@given(TEXT, TEXT.filter(bool).map(lambda text: text[:3]))
def test_no_part_of_a_stop_string_or_of_a_character_is_ever_sent(text, stop):
    assert "".join(streamed(TOKENIZER.encode(text).ids, [stop])) == text.partition(stop)[0]


def test_text_is_sent_as_soon_as_it_is_final():
    token_ids = [TOKENIZER.token_to_id(letter) for letter in "xabxa"]
    assert streamed(token_ids, ["abc"]) == ["x", "", "", "abx", "", "a"]


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens():
    token_ids = [TOKENIZER.token_to_id(letter) for letter in "abaxaba"]
    texts = ["".join(streamed(token_ids, ["aba"], least)) for least in (2, 3, 6, 7)]
    assert texts == ["", "abax", "abax", "abaxaba"]


@given(st.text())
def test_byte_level_pieces_are_the_texts_own_bytes(text):
    pieces = map(Vocabulary(TOKENIZER).piece, TOKENIZER.encode(text).ids)
    assert b"".join(pieces) == TOKENIZER.normalizer.normalize_str(text).encode()


def test_byte_fallback_pieces_keep_their_spaces_and_parts_of_characters():
    tokens = ["▁a", "é", "<0xC3>", "<0x0A>"]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["</s>"])
    pieces = [Vocabulary(tokenizer).piece(token_id) for token_id in range(6)]
    assert pieces == [b" a", "é".encode(), b"\xc3", b"\n", b"</s>", b""]
