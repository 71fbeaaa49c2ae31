import json

from harness.sim import job, nodes, scenario, service


def test_one_command_compares_the_three_modes(live):
    chat = service(live.folder, "chat", [(0, 1), (1800, 1), (3600, 6)])
    scenario(live.folder, nodes(), chat, job("train", "50m", gpus=4))

    modes = json.loads(live.cli("simulate", "scenario.yaml", "--compare", "--json").stdout)

    assert list(modes) == ["static", "evict", "tidal"]
    assert modes["static"]["training"] == 0 < modes["tidal"]["training"]


def test_packing_drops_what_does_not_fit_and_moves_nothing(live):
    (live.folder / "n.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\na,8000,1024,2,T4\n")
    (live.folder / "p.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
        "half,1000,1,1,500,\npair,1000,1,2,1000,\nother,1000,1,1,1000,A10\nwhole,1000,1,1,1000,T4\n"
    )

    done = live.cli("simulate", "--pack", "--nodes=n.csv", "--jobs=p.csv", "--events=e", "--json")

    assert json.loads(done.stdout)["allocation"] == 0.75
    events = map(json.loads, (live.folder / "e").read_text().splitlines())
    fates = {event["workload"]: event["event"] for event in events}
    assert fates == {"half": "started", "pair": "rejected", "other": "rejected", "whole": "started"}


def test_a_file_that_is_no_recording_is_refused(live):
    (live.folder / "steps").write_text("hello\n")

    done = live.cli("simulate", "--replay=steps")

    assert (done.returncode, done.stderr[:8]) == (2, "steps:1:")
