import pytest

from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.pod_lists import read_nodes, read_pods
from tidelane.formats.traffic import read_traffic
from tidelane.model.errors import Refused


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_text(text, encoding)
        return tmp_path / "t.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5\n60,3\n",
        "time_s,requests\n160,3\n100,1.5\n130,\n",
        "Time;Value\r\n2026-05-13 09:00;1,5\r\n2026-05-13 09:01;3\r\n",
    ],
)
def test_traffic_reads_alike_however_it_was_saved(saved, text):
    series = read_traffic(saved(text, "utf-16"))

    assert (series.times_s, series.values) == ((0, 60), (1.5, 3))


def test_a_log_of_single_requests_is_counted(saved):
    rows = "".join(f"2023-11-16 18:00:{second:02},10,2\n" for second in (1, 2, 3, 55))

    series = read_traffic(saved(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}"))

    assert dict(zip(series.times_s, series.values, strict=True)) == {0: 3, 10: 0, 40: 0, 50: 1}


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_traffic, "", "no rows"),
        (read_traffic, "time_s,requests\n0,1\n60,-2\n", r"t.csv:3: requests: -2 is not a demand"),
        (read_traffic, "time_s,requests\n0,1\n99999999,1\n", "limit of 400 days"),
        (read_job_trace, "submit,duration,gpus\n0,-5,1\n", r"t.csv:2: duration: -5 is out of"),
        (read_job_trace, "submit,gpus\n0,1\n", "no column duration"),
        (read_nodes, "sn,cpu_milli,memory_mib,gpu\na,1,1,1\na,1,1,1\n", "t.csv:3: sn: there is"),
        (read_pods, "name,cpu_milli,memory_mib,num_gpu\na,1,1,1.5\n", "t.csv:2: gpu: 1.5 mixes"),
    ],
)
def test_a_wrong_trace_is_refused_with_its_line(saved, read, text, message):
    with pytest.raises(Refused, match=message):
        read(saved(text))


def test_the_public_traces_are_read_whole(reference):
    data = reference / "data"

    assert len(read_job_trace(data / "jobs/philly.csv")) == 82_247
    assert len(read_pods(data / "packing/openb_pod_list_gpuspec33.csv")) == 8152
    nodes = read_nodes(data / "packing/openb_node_list_gpu_node.csv")
    assert sum(len(node.devices) for node in nodes.values()) == 6212


def test_each_worker_of_a_job_has_its_gpus(saved):
    text = "job_name,gpu_request,worker_num,submit_time,duration\na,1,12,0,60\nb,4,2,5,60\n"

    assert [(job.name, job.gpus) for job in read_job_trace(saved(text))] == [("a", 12), ("b", 8)]


def test_gpus_beside_a_count_of_nodes_have_two_readings(saved, caplog):
    path = saved("submit,duration,gpus,num_nodes\n0,60,8,4\n")

    [each] = read_job_trace(path, "per_worker")
    [total] = read_job_trace(path, "total")
    assert (each.gpus, each.fields) == (32, {"nodes": 4, "gpu": 8})
    assert (total.gpus, total.fields) == (8, {"nodes": 4, "gpu": 2})
    assert not caplog.messages
    assert read_job_trace(path) == [total]
    assert "job_gpus: per_worker" in caplog.text


def test_fewer_gpus_than_workers_are_those_of_each(saved):
    [job] = read_job_trace(saved("submit,duration,gpus,workers\n0,60,1,12\n"))

    assert job.gpus == 12


def test_the_standard_workload_format_is_read(saved, caplog):
    rest = "-1 -1 4 900 -1 1 7 1 -1 1 -1 -1 -1"
    text = f"; Version: 2\n1 0 2 500 6 {rest}\n2 30 0 -1 -1 {rest}\n3 40 0 80 -1 {rest}\n"

    jobs = read_job_trace(saved(text))

    assert [job[:4] for job in jobs] == [("1", 0, 500, 6), ("3", 40, 80, 4)]
    assert "processor" in caplog.text
    with pytest.raises(Refused, match=r"t\.csv:5: .*Standard Workload Format"):
        read_job_trace(saved(f"{text}4 50 0\n"))


def test_an_sacct_dump_of_other_columns_is_refused_with_the_command(saved):
    with pytest.raises(Refused, match="sacct -a"):
        read_job_trace(saved("Submit|ReqCPUS|QOS\n2026-01-05T10:00:00|4|normal\n"))
