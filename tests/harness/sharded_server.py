"""A replica of two nodes. Its leader answers each request with a word from its follower.

It has vLLM's routes for sleeping and, as there, the leader's put both to sleep.
"""

import json
import os
import socket
import threading
import time
from pathlib import Path

from server_double import serve

RENDEZVOUS = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
SHOWN = ("NODE_RANK", "NNODES", "MASTER_PORT", "PET_NODE_RANK", "TIDELANE_NODE")


def about():
    return {"pid": os.getpid()} | {name: os.environ[name] for name in SHOWN}


def follow():
    while (leader := socket.socket()).connect_ex(RENDEZVOUS):
        leader.close()
        time.sleep(0.02)
    orders = []
    for line in leader.makefile():
        if (path := line.strip()) in ("/sleep?level=1", "/wake_up"):
            orders.append(path)
            print(path, flush=True)
        leader.sendall(json.dumps(about() | {"orders": orders}).encode() + b"\n")
    threading.Event().wait()


def lead():
    follower = socket.create_server(RENDEZVOUS).accept()[0]
    answers, lock = follower.makefile(), threading.Lock()

    def answer(_method, path, _body):
        if path.startswith("/server_info"):
            return 200, {"vllm_config": {"model_config": {"enable_sleep_mode": True}}}
        if held_by := path.partition("?hold=")[2]:
            print("holding", flush=True)
            while Path(held_by).exists():
                time.sleep(0.02)
        with lock:
            follower.sendall(f"{path}\n".encode())
            heard = json.loads(answers.readline())
        asleep = heard["orders"][-1:] == ["/sleep?level=1"]
        return 200, {"is_sleeping": asleep, "leader": about(), "follower": heard}

    serve(answer)


if __name__ == "__main__":
    print(f"member {os.environ['NODE_RANK']} of {os.environ['TIDELANE_REPLICA']}", flush=True)
    follow() if int(os.environ["NODE_RANK"]) else lead()
