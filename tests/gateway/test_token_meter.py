import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelane.gateway.token_meter import Meter, StreamMeter

WORD = {"choices": [{"delta": {"content": 'data: "usage": {"prompt_tokens": 1} my_tokens'}}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 12, "completion_tokens": 3}}


def events(*documents, end="\n\n"):
    return "".join(f"data: {json.dumps(each)}{end}" for each in documents).encode()


def passed(meter, data, cuts=()):
    edges = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    pieces = (data[start:end] for start, end in pairwise(edges))
    return b"".join(map(meter.feed, pieces)) + meter.flush()


def events_in(data):
    return [line for line in data.splitlines() if line]


@given(st.lists(st.integers(0, 1000)), st.booleans(), st.sampled_from(["\n\n", "\r\n\r\n"]))
def test_a_stream_is_counted_and_passed_on_wherever_it_is_cut(cuts, hide, end):
    words, usage, done = events(WORD, WORD, end=end), events(USAGE, end=end), b"data: [DONE]\n\n"
    meter = StreamMeter(hide_usage=hide)

    out = passed(meter, words + usage + done, cuts)

    assert events_in(out) == events_in(words + (b"" if hide else usage) + done)
    assert (meter.input_tokens, meter.output_tokens, meter.uncounted_output()) == (12, 3, 0)


def test_a_chunk_with_both_text_and_counts_is_never_dropped():
    stream = events(USAGE | WORD)

    assert passed(StreamMeter(hide_usage=True), stream) == stream


def test_a_stream_that_breaks_off_is_estimated_by_its_events():
    meter, word = StreamMeter(hide_usage=True), {"choices": [{"delta": {"content": "data: x"}}]}

    for _ in range(5):
        meter.feed(events(word))

    assert (meter.input_tokens, meter.uncounted_output()) == (None, 5)


def test_a_caller_who_hangs_up_at_done_is_counted_exactly():
    meter = StreamMeter(hide_usage=False)

    meter.feed(events(WORD, USAGE) + b"data: [DONE]\n\n")

    assert (meter.output_tokens, meter.uncounted_output()) == (3, 0)


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        ({"usage": {"prompt_tokens": 4, "total_tokens": 4}, "data": [[0.1]]}, (4, 0)),
        ({"usage": {"total_tokens": 6}}, (6, None)),
        ({"usage": {"input_tokens": 1, "cache_read_input_tokens": 8, "output_tokens": 2}}, (9, 2)),
        (USAGE | {"metadata": {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}}, (12, 3)),
        ({"usage": {"prompt_tokens": -5}}, (None, None)),
        ({"usage": "high"}, (None, None)),
        ([1], (None, None)),
    ],
)
def test_only_the_answers_own_usage_counts(answer, counts):
    meter, data = Meter(), json.dumps(answer).encode()

    assert passed(meter, data, [2]) == data
    assert (meter.input_tokens, meter.output_tokens) == counts
