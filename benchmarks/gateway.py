"""What the gateway and the node's proxy cost together, beside one hop of nginx.

It needs nginx and wrk. Both proxies carry the same chat requests to the same replicas, in turns,
and the gateway counts their tokens. CPU time is that of the proxies' processes alone.
"""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.figures import heading, row
from harness.live import Live, until
from tidelane.host.listening import free_port

TURNS = 3
STREAMS, TOKENS, TOKEN_GAP_S = 64, 150, 0.02
CONNECTIONS, LOAD_S = 64, 3
PATH = "/v1/chat/completions"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Tell me about the tides. " * 8}]}
COMPLETION = {"id": "chatcmpl-" + "0" * 32, "created": 1_700_000_000, "model": "chat"}
NGINX = """
daemon off; master_process off; pid NAME.pid; error_log stderr; events {}
http {
    access_log off; keepalive_requests 1000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    SERVER
}
"""
NGINX_PROXY = """
upstream replica { server 127.0.0.1:REPLICA; keepalive 128; keepalive_requests 1000000; }
server { listen 127.0.0.1:PORT; location / {
    proxy_pass http://replica; proxy_http_version 1.1;
    proxy_set_header Connection ""; proxy_buffering off;
} }
"""


@dataclass
class Proxy:
    url: str
    token: str
    pids: list[int]

    def cpu_s(self) -> float:
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids)


def usage(output_tokens: int) -> dict[str, int]:
    total = 50 + output_tokens
    return {"prompt_tokens": 50, "completion_tokens": output_tokens, "total_tokens": total}


def nginx_command(folder: Path, name: str, server: str) -> str:
    """A shell command that runs nginx on $PORT."""
    (folder / f"{name}.in").write_text(NGINX.replace("NAME", name).replace("SERVER", server))
    configure = f'cd {folder} && sed "s/PORT/$PORT/" {name}.in > {name}.conf'
    return f"{configure} && exec {shutil.which('nginx')} -e stderr -p . -c {name}.conf"


def whole_answers(folder: Path) -> str:
    """A replica that answers at once. It is nginx too, so that it is not what is measured."""
    choice = {"index": 0, "message": {"role": "assistant", "content": "They come and go."}}
    answer = json.dumps({**COMPLETION, "choices": [choice], "usage": usage(5)})
    server = f"listen 127.0.0.1:PORT; default_type application/json; return 200 '{answer}';"
    return nginx_command(folder, "replica", f"server {{ {server} }}")


async def stream_tokens(request: web.Request) -> web.StreamResponse:
    """A replica that streams as vLLM does: one event for each token, then the usage if asked."""

    def event(**fields: object) -> bytes:
        chunk = {**COMPLETION, "object": "chat.completion.chunk", **fields}
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()

    options = (await request.json()).get("stream_options", {})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    token = event(choices=[{"index": 0, "delta": {"content": " tide"}, "finish_reason": None}])
    for _ in range(TOKENS):
        await asyncio.sleep(TOKEN_GAP_S)
        await response.write(token)
    if options.get("include_usage"):
        await response.write(event(choices=[], usage=usage(TOKENS)))
    await response.write(b"data: [DONE]\n\n")
    return response


def cpu_per_chunk(proxy: Proxy) -> dict[str, float]:
    async def read_one(session: aiohttp.ClientSession, index: int) -> None:
        await asyncio.sleep(TOKEN_GAP_S * index / STREAMS)
        async with session.post(proxy.url + PATH, json={**CHAT, "stream": True}) as answer:
            assert (await answer.read()).count(b" tide") == TOKENS, answer

    async def read_all() -> None:
        headers = {"Authorization": f"Bearer {proxy.token}"}
        async with aiohttp.ClientSession(headers=headers) as session:
            await asyncio.gather(*(read_one(session, index) for index in range(STREAMS)))

    before_s = proxy.cpu_s()
    uvloop.run(read_all())
    return {"CPU for each streamed chunk, µs": (proxy.cpu_s() - before_s) * 1e6 / STREAMS / TOKENS}


def request_rate(proxy: Proxy) -> dict[str, float]:
    headers = [f"-HAuthorization: Bearer {proxy.token}", "-HContent-Type: application/json"]
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(
            f"wrk.method = 'POST'; wrk.body = [==[{json.dumps(CHAT)}]==]", file=script, flush=True
        )
        load = ["-t1", "-T30s", f"-c{CONNECTIONS}", f"-d{LOAD_S}s", f"-s{script.name}", *headers]
        before_s = proxy.cpu_s()
        report = subprocess.check_output(["wrk", *load, proxy.url + PATH], text=True)
    assert not re.search("Non-2xx|Socket errors", report), report
    requests = int(re.findall(r"(\d+) requests in", report)[0])
    return {
        "requests a second": float(re.findall(r"Requests/sec: +([\d.]+)", report)[0]),
        "CPU for each request, µs": (proxy.cpu_s() - before_s) * 1e6 / requests,
    }


def listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def both_proxies(replica: Callable[[Path], str]) -> Iterator[tuple[Proxy, Proxy]]:
    with tempfile.TemporaryDirectory() as name, Live(name) as live:
        folder, port = Path(name), free_port()
        run = f"echo $PORT; {replica(folder)}"
        url = live.up().serve("chat", run=run, health=None, models=["chat"], concurrency=256)
        replica_port = until(lambda: re.findall(r"\d{4,5}", live.log("chat")))[0]
        key = live.cli("key", "create", "benchmark", "--service=chat").stdout.strip()
        pids = [live.processes[part].pid for part in ("gateway", "a")]
        ours = Proxy(url.rsplit("/", 2)[0], key, pids)
        until(lambda: b"chat" in live.http(f"{ours.url}/v1/models", token=key)[1])
        command = nginx_command(folder, "proxy", NGINX_PROXY.replace("REPLICA", replica_port))
        nginx = subprocess.Popen(command, shell=True, env=os.environ | {"PORT": str(port)})
        try:
            until(lambda: listens(port))
            yield ours, Proxy(f"http://127.0.0.1:{port}", key, [nginx.pid])
            counted = until(lambda: json.loads(live.cli("report", "tokens", "--json").stdout))
            assert re.search(r"'output_tokens': [1-9]", str(counted)), counted
        finally:
            nginx.kill()
            nginx.wait()


def compare(replica: Callable[[Path], str], measure: Callable[[Proxy], dict[str, float]]) -> None:
    with both_proxies(replica) as proxies:
        turns = [[measure(proxy) for proxy in proxies] for _ in range(TURNS)]
    for figure in turns[0][0]:
        ours, nginx = (median(turn[side][figure] for turn in turns) for side in (0, 1))
        ratios = ", ".join(f"{turn[0][figure] / turn[1][figure]:.2f}" for turn in turns)
        row(figure, f"{ours:,.0f}; nginx {nginx:,.0f}: {ours / nginx:.2f} times ({ratios})")


def main() -> None:
    if not (shutil.which("nginx") and shutil.which("wrk")):
        sys.exit("This benchmark needs nginx and wrk on the PATH. Debian has both.")
    heading(f"Both hops beside nginx, medians of {TURNS} turns")
    here = f"cd {Path(__file__).parents[1]}; PYTHONPATH=tests"
    compare(lambda _: f"{here} exec {sys.executable} -m benchmarks.gateway replica", cpu_per_chunk)
    compare(whole_answers, request_rate)


def serve_streams() -> None:
    app = web.Application()
    app.router.add_post(PATH, stream_tokens)
    port = int(os.environ["PORT"])
    web.run_app(app, host="127.0.0.1", port=port, print=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    serve_streams() if sys.argv[1:] == ["replica"] else main()
