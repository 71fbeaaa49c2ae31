"""Every route of the server, called with every role and with no token."""

import re
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules

import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tidelane.model.hardware import Hardware
from tidelane.model.identity import Role
from tidelane.model.protocol import GatewayHello, Hello
from tidelane.model.reports import Contact
from tidelane.server import routes
from tidelane.server.app import make_app

NO_TOKEN, BAD_TOKEN = "no token", "a bad token"
ADMINS = {"admin"}
MEMBERS = {"member", *ADMINS}
VIEWERS = {"viewer", *MEMBERS}
ANYONE = {NO_TOKEN, BAD_TOKEN, *Role}
NO_TIDELANE_TOKEN = set()

RULES = {
    "GET /": ANYONE,
    "GET /assets/{name}": ANYONE,
    "GET /healthz": ANYONE,
    "GET /readyz": ANYONE,
    "GET /login/callback": ANYONE,
    "GET /api/v1/login": ANYONE,
    "POST /api/v1/login/start": ANYONE,
    "POST /api/v1/login/finish": ANYONE,
    "GET /metrics": VIEWERS,
    "POST /slurm/{command}": VIEWERS,
    "GET /dashboard/map": VIEWERS,
    "GET /dashboard/nodes/{node}": VIEWERS,
    "GET /dashboard/services": VIEWERS,
    "GET /dashboard/services/{name:path}": VIEWERS,
    "GET /dashboard/timeline": VIEWERS,
    "GET /dashboard/workloads": VIEWERS,
    "GET /dashboard/workloads/{name:path}": VIEWERS,
    "POST /api/v1/apply": MEMBERS,
    "GET /api/v1/audit": ADMINS,
    "GET /api/v1/budgets": VIEWERS,
    "GET /api/v1/history": VIEWERS,
    "POST /api/v1/jobs": MEMBERS,
    "POST /api/v1/jobs/cancel": MEMBERS,
    "GET /api/v1/keys": MEMBERS,
    "POST /api/v1/keys": MEMBERS,
    "DELETE /api/v1/keys/{name}": MEMBERS,
    "WS /api/v1/links/agent": {"agent", *ADMINS},
    "WS /api/v1/links/gateway": {"gateway", *ADMINS},
    "GET /api/v1/nodes": VIEWERS,
    "GET /api/v1/nodes/{node}/drain": VIEWERS,
    "POST /api/v1/nodes/{node}/drain": ADMINS,
    "POST /api/v1/nodes/{node}/undrain": ADMINS,
    "GET /api/v1/openapi.json": VIEWERS,
    "POST /api/v1/outputs/of/{allocation}": {"agent", *ADMINS},
    "PUT /api/v1/outputs/of/{allocation}": {"agent", *ADMINS},
    "GET /api/v1/overview": VIEWERS,
    "POST /api/v1/policy/check": MEMBERS,
    "GET /api/v1/pools": VIEWERS,
    "POST /api/v1/pools/{pool}/join": NO_TIDELANE_TOKEN,
    "GET /api/v1/presets": VIEWERS,
    "GET /api/v1/prices": VIEWERS,
    "GET /api/v1/queues": VIEWERS,
    "GET /api/v1/datasets": VIEWERS,
    "GET /api/v1/reports/cost": VIEWERS,
    "GET /api/v1/reports/energy": VIEWERS,
    "GET /api/v1/reports/idle": VIEWERS,
    "GET /api/v1/reports/rightsizing": VIEWERS,
    "GET /api/v1/reports/tokens": VIEWERS,
    "GET /api/v1/reservations": VIEWERS,
    "GET /api/v1/search": VIEWERS,
    "GET /api/v1/secrets": MEMBERS,
    "PUT /api/v1/secrets/{name}": MEMBERS,
    "DELETE /api/v1/secrets/{name}": MEMBERS,
    "GET /api/v1/snapshot": ADMINS,
    "GET /api/v1/specs": VIEWERS,
    "DELETE /api/v1/specs/{type}/{name:path}": MEMBERS,
    "POST /api/v1/tickets": ADMINS,
    "GET /api/v1/tokens": VIEWERS,
    "POST /api/v1/tokens": ADMINS,
    "POST /api/v1/tokens/join": {"join"},
    "DELETE /api/v1/tokens/{name}": VIEWERS,
    "GET /api/v1/uploads": VIEWERS,
    "PUT /api/v1/uploads/{digest}": MEMBERS,
    "POST /api/v1/uploads/{digest}/keep": MEMBERS,
    "GET /api/v1/uploads/of/{allocation}": {"agent", *ADMINS},
    "GET /api/v1/whoami": VIEWERS,
    "GET /api/v1/workloads": VIEWERS,
    "GET /api/v1/workloads/{name}": VIEWERS,
    "POST /api/v1/workloads/{name}/cancel": MEMBERS,
    "POST /api/v1/workloads/{name}/edit": MEMBERS,
    "POST /api/v1/workloads/{name}/hold": MEMBERS,
    "POST /api/v1/workloads/{name}/release": MEMBERS,
    "WS /api/v1/workloads/{name}/exec": MEMBERS,
    "GET /api/v1/workloads/{name}/forecast": VIEWERS,
    "POST /api/v1/workloads/{name}/history": MEMBERS,
    "GET /api/v1/workloads/{name}/link": MEMBERS,
    "GET /api/v1/workloads/{name}/logs": VIEWERS,
    "GET /api/v1/workloads/{name}/logs/pieces": VIEWERS,
    "GET /api/v1/workloads/{name}/outputs": MEMBERS,
    "POST /api/v1/workloads/{name}/pause": MEMBERS,
    "POST /api/v1/workloads/{name}/rerun": MEMBERS,
    "WS /api/v1/workloads/{name}/ports/{port}": MEMBERS,
    "POST /api/v1/workloads/{name}/resume": MEMBERS,
    "GET /api/v1/workloads/{name}/rollout": VIEWERS,
    "GET /api/v1/workloads/{name}/rollout/history": VIEWERS,
    "POST /api/v1/workloads/{name}/rollout/undo": MEMBERS,
    "GET /api/v1/workloads/{name}/wait": VIEWERS,
    "GET /api/v1/workloads/{name}/why": VIEWERS,
}
GREETINGS = {
    "/api/v1/links/agent": Hello("someone", Hardware(), Contact()),
    "/api/v1/links/gateway": GatewayHello("http://127.0.0.1"),
}


def served_routes():
    routers = [import_module(f"{routes.__name__}.{m.name}") for m in iter_modules(routes.__path__)]
    found = [route for module in routers for route in module.router.routes]
    found += [route for route in make_app(None).routes if hasattr(route, "path")]
    return {f"{m} {r.path}" for r in found for m in getattr(r, "methods", None) or ["WS"]}


def is_let_in(server, route, token):
    """Past the check of its role, a call about something that is not there fails otherwise."""
    method, path = route.split()
    url = server.access["url"] + re.sub(r"{[^}]+}", "nothing", path.replace("{type}", "job"))
    if method != "WS":
        status, answer = server.http(url, None if method == "GET" else b"{}", token, method)
        assert status < 500, (route, answer)
        return status not in (401, 403)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with connect(f"ws{url[4:]}", additional_headers=headers, proxy=None) as socket:
        if path in GREETINGS:
            with suppress(ConnectionClosed):
                socket.send(msgspec.msgpack.encode(GREETINGS[path]))
        answer = msgspec.msgpack.decode(socket.recv(30))
    return not re.search("token|role", answer.get("reason", answer.get("error", "")))


def test_every_route_has_a_rule():
    served = served_routes()

    assert served - RULES.keys() == set(), (
        "Give each of these routes a parameter of the type Viewer, Member or Admin from "
        f"server/auth.py, and say who may call it with a line in RULES in {__file__}."
    )
    assert RULES.keys() - served == set(), "These routes are gone. Remove their lines from RULES."


def test_each_route_lets_in_exactly_those_of_its_rule(live):
    live.start("server", "server", "--port=0")
    tokens = {NO_TOKEN: "", BAD_TOKEN: "tl_guess"}
    tokens |= {role.value: live.token("someone", role) for role in Role}

    let_in = {}
    for route in sorted(RULES.keys() & served_routes()):
        let_in[route] = {who for who, token in tokens.items() if is_let_in(live, route, token)}
        if route.endswith("tokens/join"):
            tokens["join"] = live.token("someone", "join")

    assert let_in == {route: RULES[route] for route in let_in}
