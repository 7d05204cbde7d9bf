from hypothesis import given
from hypothesis import strategies as st

from mmhandoff.server.prefill.text import TextStream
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
