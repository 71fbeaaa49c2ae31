from concurrent.futures import ThreadPoolExecutor
from threading import Event

from harness.live import until


def services_by_card(box):
    return sorted(sorted(gpu.workloads) for gpu in box.client.nodes()[0].gpus)


def test_quiet_models_share_a_card_and_are_parted_under_load_with_no_failed_request(box):
    box.sleeper("train", gpu=1)
    fields = {"gpu": 1, "gpu_memory": "20GiB", "concurrency": 1}
    urls, done = [box.serve(name, **fields) for name in "xy"], Event()
    assert services_by_card(box) == [["train"], ["x", "y"]]

    def keep_asking(url):
        return {box.http(f"{url}/?sleep=0.5")[0] for _ in range(400) if not done.is_set()}

    with ThreadPoolExecutor(8) as pool:
        statuses = [pool.submit(keep_asking, url) for url in urls * 4]
        try:
            until(lambda: services_by_card(box) == [["x"], ["y"]], within=180)
        finally:
            done.set()

    assert [each.result() for each in statuses] == [{200}] * 8


def test_a_request_does_not_wait_for_an_idle_neighbours_time_out(box):
    fields = {"gpu": 2, "replicas": "0..1", "idle_timeout": "1h"}
    x, y = (box.serve(name, ready=0, **fields) for name in "xy")

    assert [box.http(url)[0] for url in (x, y, x)] == [200] * 3
