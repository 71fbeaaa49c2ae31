from pkgutil import iter_modules

from harness.live import until
from harness.teams import User
from tidelane.server import app, routes


def test_a_slurm_script_whose_secret_is_gone_fails_without_running(live):
    live.start("server", "server", "--port=0")
    ada = User(live, "ada")
    ada.call("PUT", "/secrets/hf", {"value": "correct-horse"}, answer=bytes)
    job = ada.submit(
        "script", "#!/bin/sh\ntrue\n", slurm={"output": "/dev/null"}, secrets={"HF": "hf"}
    )
    ada.call("DELETE", "/secrets/hf", answer=bytes)

    live.start("a", "agent", "--name=a", "--emulate-gpus=H100:1")

    assert ada.client.wait(job.id).state == "failed"
    until(lambda: 'no secret "hf"' in ada.log("script"))


def test_every_module_of_routes_is_served():
    modules = [getattr(routes, module.name) for module in iter_modules(routes.__path__)]

    assert {id(module.router) for module in modules} == set(map(id, app.ROUTERS))
