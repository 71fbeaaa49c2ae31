"""Traffic as it is exported: by pod, by dashboard, by Prometheus and as a log of requests."""

import json

import pytest

from tidelane.formats.traffic import read_traffic
from tidelane.model.errors import Refused
from tidelane.sim.scenario import read_scenario

UNEVEN = ("2026-04-01 08:00:01", "2026-04-01 08:00:04", "2026-04-01 08:03:47")


@pytest.fixture
def read(tmp_path):
    def read(text, *demand):
        (tmp_path / "t.csv").write_text(text)
        return read_traffic(tmp_path / "t.csv", *demand)

    return read


@pytest.mark.parametrize("label", ["pod", "region"])
def test_parts_with_equal_values_are_all_counted(read, label):
    rows = "".join(f"{time},5,{part}\n" for time in (0, 60) for part in "abc")

    assert read(f"time,value,{label}\n{rows}").values == (15, 15)


def test_pods_that_are_scraped_at_different_moments_are_summed(read):
    rows = "".join(f"{t},5,a\n{t + 7},3,b\n" for t in (0, 60, 120))

    assert read(f"time,value,pod\n{rows}").values == (5, 8, 8, 8, 8, 8)


def test_a_pod_that_has_gone_counts_no_more(read):
    assert read("time,value,pod\n0,5,a\n0,3,b\n60,5,a\n120,4,a\n120,1,b\n180,2,a\n").values == (
        8, 5, 5, 2,
    )  # fmt: skip


def test_equal_rows_count_once_with_a_warning_unless_the_column_is_named(read, caplog):
    text = "time,value\n0,5\n0,5\n60,1\n"

    assert read(text, "value").values == (10, 1)
    assert not caplog.messages
    assert read(text).values == (5, 1)
    assert "t.csv:3" in caplog.text


@pytest.mark.parametrize(
    "names", ["llm-0,llm-1", "llm-6d4cf56db6-x7k2p,llm-6d4cf56db6-9qzvb", "Value,Value"]
)
def test_a_column_for_each_pod_is_summed(read, names):
    assert read(f"Time,{names}\n0,2,3\n60,4,\n").values == (5, 4)


def test_columns_of_different_things_are_refused_until_one_is_chosen(read):
    text = "time,low,high\n0,2,3\n60,4,5\n"

    with pytest.raises(Refused, match=r"low, high.*demand"):
        read(text)
    with pytest.raises(Refused, match="no column"):
        read(text, "middle")
    assert read(text, "High").values == (3, 5)
    assert read(text, "sum").values == (5, 9)


@pytest.mark.parametrize(
    ("header", "cells"), [("timestamp,latency_ms", "250"), ("at,status,seconds,n", "ok,9,2")]
)
def test_a_log_is_counted_and_its_measures_are_no_demand(read, header, cells, caplog):
    series = read(header + "".join(f"\n{time},{cells}" for time in UNEVEN))

    assert (sum(series.values), series.times_s[-1]) == (3, 220)
    assert "one request" in caplog.text


def test_latency_at_even_times_is_neither_demand_nor_a_log(read):
    text = "time,latency_ms\n0,250\n60,300\n120,200\n"

    with pytest.raises(Refused, match="demand"):
        read(text)
    assert sum(read(text, "rows").values) == 3


def test_json_lines_and_arrays_are_tables(read):
    records = [{"timestamp": time, "usage": {"prompt_tokens": 7}} for time in UNEVEN]

    assert sum(read("\n".join(map(json.dumps, records))).values) == 3
    assert sum(read(json.dumps(records, indent=1)).values) == 3
    with pytest.raises(Refused, match=r"t\.csv:2"):
        read('{"time": 1}\n{"time": ')


def matrix(name):
    result = [
        {"metric": {"__name__": name, "pod": pod}, "values": [[1.7e9, "2"], [1.7e9 + 30, "4.5"]]}
        for pod in "ab"
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def test_prometheus_answer_is_summed_but_a_counter_is_no_demand(read):
    assert read(matrix("vllm:num_requests_running")).values == (4, 9)
    with pytest.raises(Refused, match=r"rate\("):
        read(matrix("vllm:request_success_total"))


def test_rows_without_a_value_are_left_out_with_a_warning(read, caplog):
    assert read("time,requests\n0,1\n60,\n120,3\n").values == (1, 3)
    assert "t.csv:3" in caplog.text


def test_a_scenario_settles_the_reading(tmp_path):
    (tmp_path / "t.csv").write_text("time,low,high\n0,2,3\n60,4,5\n")
    (tmp_path / "s.yaml").write_text(
        "{type: node, name: n, gpu: 'H100:8'}\n---\n"
        "{type: service, name: s, gpu: 1, simulate: {traffic: t.csv, demand: high}}"
    )

    assert read_scenario([tmp_path / "s.yaml"]).traffic["s"].series.values == (3, 5)


def test_a_column_named_time_is_not_the_clock_beside_full_timestamps(read):
    rows = "".join(f"\n{at},0.4,200" for at in UNEVEN)

    assert read(f"timestamp,time,status{rows}").times_s[-1] == 220


def test_an_amount_in_what_looks_like_a_log_is_read_with_a_warning(read, caplog):
    rows = "".join(f"\n{at},30,200" for at in UNEVEN)

    assert read(f"timestamp,tokens,status{rows}").values == (30, 30, 30)
    assert "tokens is read as the demand" in caplog.text


def test_a_log_of_words_alone_is_refused_with_the_way_to_count_it(read):
    with pytest.raises(Refused, match="`rows`"):
        read("timestamp,path,user" + "".join(f"\n{at},/v1,ada" for at in UNEVEN))


def test_the_row_numbers_that_pandas_writes_are_no_demand(read):
    assert read(",time,load\n0,0,4\n1,60,4\n2,120,4\n").values == (4, 4, 4)
    assert read(",time,a,b\n0,0,1,3\n1,60,1,3\n2,120,1,3\n", "sum").values == (4, 4, 4)


def test_a_total_beside_its_parts_is_not_added_to_them(read):
    assert read("time,a,b,Total\n0,1,3,4\n60,2,3,5\n", "sum").values == (4, 5)
    assert read("time,Total\n0,4\n60,5\n", "sum").values == (4, 5)


def test_the_length_of_a_queue_is_a_demand(read):
    assert read("time,queue_length\n0,4\n60,5\n120,3\n").values == (4, 5, 3)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("time,requests_total\n0,100\n60,160\n120,190\n", "counter"),
        (
            "time,region,requests\n" + "".join(f"{t},a,5\n{t + 7},b,3\n" for t in (0, 60, 120)),
            "rename region",
        ),
    ],
)
def test_a_second_reading_is_named_until_the_demand_is_set(read, caplog, text, doubt):
    chosen = read(text, text.split("\n")[0].split(",")[-1])
    assert not caplog.messages

    assert read(text) == chosen
    assert doubt in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "time,requests_total\n0,100\n60,160\n120,90\n",
        "time,day,requests\n0,mon,1\n60,mon,2\n120,tue,3\n180,tue,4\n",
        "time,region,requests\n0,a,1\n0,b,2\n60,a,3\n60,b,4\n",
    ],
)
def test_a_plain_series_raises_no_doubt(read, caplog, text):
    read(text)

    assert not caplog.messages


def test_a_model_that_begins_late_stays_in_step_with_the_others(tmp_path):
    (path := tmp_path / "joined.csv").write_text("time,chat,coder\n0,5,\n60,6,\n120,7,3\n")

    coder = read_traffic(path, "coder")

    assert (coder.times_s, coder.values) == ((0, 60, 120), (0, 0, 3))
