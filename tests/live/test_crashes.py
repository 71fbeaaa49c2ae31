import random
import threading
import time
from contextlib import suppress

from harness.live import is_gone, is_stopped, until
from tidelane import TidelaneError


def test_a_job_outlives_both_and_its_exit_code_is_kept(live):
    live.up(gateway=False)
    live.submit("train", "echo $$; until [ -e go ]; do sleep 0.02; done; echo bye; exit 5")
    pid = int(until(lambda: live.log("train")))

    live.kill("server")
    live.kill("a")
    assert not is_gone(pid)
    (live.folder / "go").touch()
    until(lambda: is_gone(pid))
    live.start("server")
    live.start("a")

    assert live.client.wait("train", timeout=30).exit_code == 5
    assert live.log("train") == f"{pid}\nbye\n"


def test_a_job_does_not_stay_paused_when_the_agent_dies_mid_request(live):
    live.up(gpus="H100:1")
    url = live.serve(gpu=1, gpu_memory="40GiB")
    pid = live.sleeper("train", gpu=1, gpu_memory="30GiB")
    threading.Thread(target=live.http, args=(f"{url}/?sleep=60", b"x"), daemon=True).start()
    until(lambda: is_stopped(pid))

    live.kill("a")
    until(lambda: not is_stopped(pid))

    live.start("a")
    assert b'"states": ["T"]' in live.http(f"{url}/?look={pid}")[1]
    assert live.log("train") == f"{pid}\n"


def test_every_acknowledged_job_runs_exactly_once_through_kills_at_random_moments(live):
    live.up(gpus="H100:4", gateway=False)
    acknowledged, done = [], threading.Event()

    def keep_submitting():
        for number in range(5000):
            if done.wait(0.04):
                return
            with suppress(TidelaneError):
                acknowledged.append(
                    live.submit(f"j{number}", "echo $TIDELANE_JOB >> runs", gpu=1).id
                )

    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    try:
        moments = random.Random(1)
        for victim in ["server", "a"] * 4:
            time.sleep(moments.uniform(0.1, 0.5))
            live.kill(victim)
            live.start(victim)
    finally:
        done.set()
        submitter.join()

    until(lambda: not live.client.workloads(), within=60)
    runs = (live.folder / "runs").read_text().split()
    assert len(acknowledged) > 20
    assert set(acknowledged) <= set(runs)
    assert len(runs) == len(set(runs))
    assert {job.state for job in live.client.workloads(finished=True)} == {"succeeded"}
