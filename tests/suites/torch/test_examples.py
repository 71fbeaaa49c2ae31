import json
import sys

import torch

from harness.live import until
from tidelane.demo.scene import examples


def test_a_standby_replica_and_a_trainer_take_turns_and_neither_starts_again(gym):
    shared = {"gpu": 2, "selector": {"node": "a"}, "env": {"OMP_NUM_THREADS": "1"}}
    url = gym.serve(
        run=[sys.executable, str(examples() / "torch_serve.py")],
        ready=0,
        replicas="0..1",
        offload="torch",
        idle_timeout="200ms",
        deadline="1m",
        **shared,
    )
    first = json.loads(gym.http(f"{url}/generate")[1])
    checkpoint = gym.workdir / "checkpoint.pt"
    train = [sys.executable, str(examples() / "torch_train.py"), f"--checkpoint={checkpoint}"]
    gym.submit("train", train, **shared)
    until(lambda: "step 3 " in gym.log("train"), within=120)

    for _ in range(2):
        until(lambda: (gym.stages("echo"), gym.stages()) == (["offloaded"], ["running"]))
        answer = json.loads(gym.http(f"{url}/generate")[1])
        assert (answer["process"], answer["text"]) == (first["process"], first["text"])

    assert gym.events().count("offloaded") == 2
    gym.client.cancel("train")
    gym.reaches("train", "cancelled")
    last_step = until(lambda: gym.log("train")).splitlines()[-1].split()[1]
    assert torch.load(checkpoint)[0] >= int(last_step) >= 3
