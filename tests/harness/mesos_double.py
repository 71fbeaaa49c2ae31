"""Mesos's masters on loopback, written from its manual and from what its master's source does.

Every call, event and reply is parsed as the message that Mesos's .proto files define, so an unknown
field, a wrong type or a missing required field is a violation. With `folder`, tasks really run.
"""

import base64
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from google.protobuf import descriptor_pb2, json_format, message_factory

ENDED = {"TASK_FINISHED", "TASK_FAILED", "TASK_KILLED", "TASK_ERROR", "TASK_DROPPED", "TASK_GONE"}


@cache
def _messages():
    """`testbeds/cloud/mesos-schema` makes the file."""
    compiled = Path(sys.prefix, "mesos-v1.desc").read_bytes()
    return message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(compiled).file)


def check(name, value):
    package, _, kind = name.partition(".")
    message = json_format.ParseDict(value, _messages()[f"mesos.{package}.{kind}"]())
    assert message.IsInitialized(), f"{name} lacks {message.FindInitializationErrors()}"
    assert not _camel_case(value), "Mesos reads only the names that its .proto files have"
    return value


def _camel_case(value):
    if isinstance(value, dict):
        return any(key != key.lower() or _camel_case(each) for key, each in value.items())
    return isinstance(value, list) and any(map(_camel_case, value))


class Refusal(Exception):
    def __init__(self, status, text="", **headers):
        self.status, self.text, self.headers = status, text, headers


@dataclass
class Agent:
    id: str
    total: Counter
    """By resource and role."""
    attributes: dict
    unavailability: dict | None = None
    state: str = "registered"
    """Or `recovered`, while a new leader waits for it, or `unreachable`."""


@dataclass
class Framework:
    info: dict
    stream: queue.SimpleQueue | None = None
    stream_id: str = ""
    suppressed: bool = False
    refused: dict = field(default_factory=dict)


@dataclass
class Task:
    framework: str
    agent: str
    info: dict
    resources: Counter
    state: str = "TASK_STAGING"
    unacknowledged: list = field(default_factory=list)
    process: subprocess.Popen | None = None


class Mesos:
    def __init__(self, folder=None, masters=1):
        self.folder, self.lock, self._ids = folder, threading.RLock(), itertools.count()
        self.agents, self.frameworks, self.tasks, self.offers = {}, {}, {}, {}
        self.removed, self.calls, self.violations = set(), [], []
        self.credentials, self.roles, self.heartbeat_s, self.mute = None, None, 15, False
        self.before = self.after = lambda call: None
        """Hooks around each call, which may raise a `Refusal`."""
        self.masters = [_Master(self) for _ in range(masters)]
        self.leader, self.urls = self.masters[-1], [master.url for master in self.masters]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect()
        for master in self.masters:
            master.stop()
        for task in list(self.tasks.values()):
            _signal_tree(task.process, signal.SIGKILL)
        assert not self.violations

    def add_agent(self, gpus=2, cpus=8, mem=16384, reserved=(), **attributes):
        total = Counter({("gpus", "*"): gpus, ("cpus", "*"): cpus, ("mem", "*"): mem})
        with self.lock:
            agent = Agent(f"S{next(self._ids)}", total + Counter(dict(reserved)), attributes)
            self.agents[agent.id] = agent
            self._allocate()
        return agent

    def live_tasks(self):
        with self.lock:
            return {name: task for name, task in self.tasks.items() if task.state not in ENDED}

    def disconnect(self):
        with self.lock:
            for id_ in self.frameworks:
                self._disconnect(id_)

    def fail_over(self):
        """The leader dies. The next one knows no task until its agent is `registered` again."""
        with self.lock:
            self.disconnect()
            for agent in self.agents.values():
                agent.state = "recovered"
            self.masters.remove(dead := self.leader)
            self.leader = self.masters[-1]
        dead.stop()

    def tear_down(self, id_):
        with self.lock:
            self._disconnect(id_)
            self.removed.add(id_)
            del self.frameworks[id_]
            for name in [name for name, task in self.tasks.items() if task.framework == id_]:
                _signal_tree(self.tasks.pop(name).process, signal.SIGKILL)

    def kill(self, name):
        """As the command executor does: SIGTERM to every process of the task."""
        with self.lock:
            self.update(name, "TASK_KILLING")
            if process := self.tasks[name].process:
                _signal_tree(process, signal.SIGTERM)
            else:
                self.update(name, "TASK_KILLED")

    def update(self, name, state, **more):
        """An agent sends a task's next update only when the last one has been acknowledged."""
        with self.lock:
            task = self.tasks[name]
            receipt = base64.b64encode(uuid.uuid4().bytes).decode()
            task.state = state
            task.unacknowledged.append(
                _status(name, task.agent, state, source="SOURCE_EXECUTOR", uuid=receipt, **more)
            )
            if len(task.unacknowledged) == 1:
                self._forward(task)
            self._allocate()

    def handle(self, master, path, headers, call):
        """Returns a reply, or a framework whose stream is to be sent."""
        with self.lock:
            pair = base64.b64encode(":".join(self.credentials or ()).encode()).decode()
            if self.credentials and headers["Authorization"] != f"Basic {pair}":
                raise Refusal(401)
            if master is not self.leader:
                raise Refusal(307, Location=self.leader.url.removeprefix("http:") + path)
            assert headers["Content-Type"] == headers["Accept"] == "application/json"
            assert path in ("/api/v1", "/api/v1/scheduler")
            self.calls.append(check("master.Call" if path == "/api/v1" else "scheduler.Call", call))
            self.before(call)
            reply = self._tell(call) if path == "/api/v1" else self._schedule(headers, call)
            self._allocate()
            self.after(call)
            return reply

    def _tell(self, call):
        known = [a for a in self.agents.values() if a.state == "registered"]
        recovered = [a for a in self.agents.values() if a.state == "recovered"]
        hidden = {t.framework for t in self.tasks.values() if self.agents[t.agent] in recovered}
        reply = {
            "GET_AGENTS": {
                "agents": [
                    {"agent_info": _agent_info(agent), "total_resources": _resources(agent.total)}
                    | {"active": True, "version": "1.11.0"}
                    for agent in known
                ],
                "recovered_agents": [_agent_info(agent) for agent in recovered],
            },
            "GET_FRAMEWORKS": {
                "frameworks": [
                    {"framework_info": each.info, "recovered": False}
                    | dict.fromkeys(("active", "connected"), bool(each.stream))
                    for id_, each in self.frameworks.items()
                    if each.stream or id_ not in hidden
                ]
            },
        }[call["type"]]
        body = {key: value for key, value in reply.items() if value}
        return check("master.Response", {"type": call["type"], call["type"].lower(): body})

    def _schedule(self, headers, call):
        kind, id_ = call["type"].lower(), call.get("framework_id", {}).get("value")
        if kind == "subscribe":
            assert "Mesos-Stream-Id" not in headers
            assert call.get("framework_id") == call[kind]["framework_info"].get("id")
            return self._subscribe(id_, **call[kind])
        if id_ not in self.frameworks:
            raise Refusal(400, "Framework cannot be found")
        if not self.frameworks[id_].stream:
            raise Refusal(403, "Framework is not subscribed")
        assert headers["Mesos-Stream-Id"]
        if headers["Mesos-Stream-Id"] != self.frameworks[id_].stream_id:
            raise Refusal(400, "The stream ID does not match")
        return getattr(self, f"_on_{kind}")(id_, **call[kind])

    def _subscribe(self, id_, framework_info, suppressed_roles=()):
        assert not id_ or id_ in self.removed | self.frameworks.keys(), "an id of its own making"
        assert "MULTI_ROLE" in _capabilities(framework_info)
        roles = framework_info["roles"]
        assert set(suppressed_roles) <= set(roles)
        assert not self.credentials or framework_info["principal"] == self.credentials[0]
        framework = Framework(framework_info, queue.SimpleQueue(), str(uuid.uuid4()))
        if id_ in self.removed or not set(roles) <= set(self.roles or roles):
            cause = "Framework has been removed" if id_ in self.removed else "Not authorized"
            self._send(framework, "ERROR", message=cause)
            framework.stream.put(None)
            return framework
        if id_:
            self._send(self.frameworks[id_], "ERROR", message="Framework failed over")
            self._disconnect(id_)
        id_ = id_ or f"F{next(self._ids)}"
        framework.info = framework_info | {"id": {"value": id_}}
        framework.suppressed, self.frameworks[id_] = bool(suppressed_roles), framework
        beat = {"heartbeat_interval_seconds": self.heartbeat_s}
        self._send(framework, "SUBSCRIBED", framework_id={"value": id_}, **beat)
        for task in self.tasks.values():
            if task.framework == id_:
                self._forward(task)
        return framework

    def _on_revive(self, id_, roles):
        assert roles == self.frameworks[id_].info["roles"]
        self.frameworks[id_].suppressed, self.frameworks[id_].refused = False, {}

    def _on_suppress(self, id_, roles):
        assert roles == self.frameworks[id_].info["roles"]
        self.frameworks[id_].suppressed = True

    def _on_decline(self, id_, offer_ids, filters):
        for offer in filter(None, (self.offers.pop(each["value"], None) for each in offer_ids)):
            if filters["refuse_seconds"]:
                self.frameworks[id_].refused[offer[1]] = offer[2]

    def _on_accept(self, id_, offer_ids, operations, filters):
        offers = [self.offers.pop(each["value"], None) for each in offer_ids]
        assert len({offer[1] for offer in offers if offer}) <= 1, "offers of several agents"
        left = sum((offer[2] for offer in offers if offer), Counter())
        infos = [info for each in operations for info in each["launch"]["task_infos"]]
        for info in infos:
            name, agent = info["task_id"]["value"], info["agent_id"]["value"]
            if not all(offers):
                why = {"reason": "REASON_INVALID_OFFERS", "message": "Offer is no longer valid"}
                dropped = _status(name, agent, "TASK_DROPPED", **why)
                self._send(self.frameworks[id_], "UPDATE", status=dropped)
                continue
            asked = Counter()
            for each in info["resources"]:
                assert each["allocation_info"]["role"] in self.frameworks[id_].info["roles"]
                asked[each["name"], each["role"]] += each["scalar"]["value"]
            assert name not in self.tasks
            assert agent == offers[0][1]
            assert asked <= left
            left -= asked
            self.tasks[name] = Task(id_, agent, info, asked)
        for info in infos if all(offers) else ():
            self._run(info["task_id"]["value"])

    def _on_kill(self, id_, task_id, agent_id=None):
        task = self._known(id_, task_id["value"])
        if not task:
            self._on_reconcile(id_, [{"task_id": task_id, "agent_id": agent_id}])
        elif task.state not in {*ENDED, "TASK_KILLING"}:
            self.kill(task_id["value"])

    def _on_acknowledge(self, id_, agent_id, task_id, uuid):
        task = self._known(id_, task_id["value"])
        if task and task.unacknowledged and task.unacknowledged[0]["uuid"] == uuid:
            assert agent_id["value"] == task.agent
            if task.unacknowledged.pop(0)["state"] in ENDED:
                del self.tasks[task_id["value"]]
            self._forward(task)

    def _on_reconcile(self, id_, tasks):
        every = [{"task_id": {"value": name}} for name in self.tasks if self._known(id_, name)]
        for each in tasks or every:
            name, agent = each["task_id"]["value"], (each.get("agent_id") or {}).get("value")
            places = [a.state for a in self.agents.values() if agent in (None, a.id)]
            if task := self._known(id_, name):
                sent = task.unacknowledged[0]["state"] if task.unacknowledged else task.state
                state, agent = sent, task.agent
            elif "recovered" in places:
                continue
            elif agent and places:
                state = "TASK_GONE" if places == ["registered"] else "TASK_UNREACHABLE"
            else:
                state = "TASK_UNKNOWN"
            status = _status(name, agent, state, reason="REASON_RECONCILIATION")
            self._send(self.frameworks[id_], "UPDATE", status=status)

    def _known(self, id_, name):
        task = self.tasks.get(name)
        here = task and task.framework == id_ and self.agents[task.agent].state == "registered"
        return task if here else None

    def _run(self, name):
        task = self.tasks[name]
        self.update(name, "TASK_STARTING")
        if self.folder:
            (sandbox := Path(self.folder, name)).mkdir()
            command = task.info["command"]
            env = {each["name"]: each["value"] for each in command["environment"]["variables"]}
            with (sandbox / "stderr").open("w") as log:
                task.process = subprocess.Popen(
                    ["sh", "-c", command["value"]],
                    env={"PATH": os.defpath, "MESOS_SANDBOX": str(sandbox), **env},
                    cwd=sandbox,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            threading.Thread(target=self._reap, args=[name, task], daemon=True).start()
        self.update(name, "TASK_RUNNING")

    def _reap(self, name, task):
        code = task.process.wait()
        with self.lock:
            ending = "TASK_FAILED" if code else "TASK_FINISHED"
            ending = "TASK_KILLED" if task.state == "TASK_KILLING" else ending
            if name in self.tasks:
                self.update(name, ending, message=f"Command exited with status {code}")

    def _allocate(self):
        for (id_, framework), agent in itertools.product(
            self.frameworks.items(), self.agents.values()
        ):
            [role], free = framework.info["roles"], agent.total.copy()
            taken = [t.resources for t in self.live_tasks().values() if t.agent == agent.id]
            taken += [offer[2] for offer in self.offers.values() if offer[1] == agent.id]
            free -= sum(taken, Counter())
            free = Counter({key: value for key, value in free.items() if key[1] in ("*", role)})
            able = "GPU_RESOURCES" in _capabilities(framework.info) or not agent.total["gpus", "*"]
            wanted = framework.stream and not framework.suppressed and able
            fresh = not free <= framework.refused.get(agent.id, Counter())
            if wanted and fresh and agent.state == "registered":
                self.offers[offer_id := f"O{next(self._ids)}"] = id_, agent.id, free
                allocated = {"allocation_info": {"role": role}}
                offer = _agent_info(agent) | allocated
                offer |= {"id": {"value": offer_id}, "agent_id": {"value": agent.id}}
                offer |= {"framework_id": {"value": id_}}
                offer |= {"resources": [each | allocated for each in _resources(free)]}
                offer |= {"unavailability": agent.unavailability} if agent.unavailability else {}
                self._send(framework, "OFFERS", offers=[offer])

    def rescind_offers(self):
        for offer_id in list(self.offers):
            framework = self.frameworks[self.offers.pop(offer_id)[0]]
            self._send(framework, "RESCIND", offer_id={"value": offer_id})

    def _forward(self, task):
        if task.unacknowledged and self.agents[task.agent].state == "registered":
            self._send(self.frameworks[task.framework], "UPDATE", status=task.unacknowledged[0])

    def _send(self, framework, kind, **body):
        event = check("scheduler.Event", {"type": kind, kind.lower(): body})
        if framework.stream:
            framework.stream.put(event)

    def _disconnect(self, id_):
        if stream := self.frameworks[id_].stream:
            stream.put(None)
        self.frameworks[id_] = Framework(self.frameworks[id_].info)
        self.offers = {key: offer for key, offer in self.offers.items() if offer[0] != id_}


class _Master(ThreadingHTTPServer):
    def __init__(self, mesos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.mesos, self.url = mesos, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        mesos = self.server.mesos
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server not in mesos.masters:
            self.close_connection = True
            return
        try:
            reply = mesos.handle(self.server, self.path, self.headers, call)
        except Refusal as refusal:
            self._reply(refusal.status, refusal.text, **refusal.headers)
        except Exception as error:
            mesos.violations.append(f"{error!r} in {call}")
            self._reply(400, repr(error))
        else:
            if isinstance(reply, Framework):
                self._stream(reply)
            else:
                self._reply(200 if reply else 202, json.dumps(reply) if reply else "")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _reply(self, status, text, **headers):
        self._head(status, {"Content-Length": len(text.encode()), **headers})
        self.wfile.write(text.encode())

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, framework):
        """Each record is cut in two, since a chunk may end anywhere in one."""
        mesos, self.close_connection = self.server.mesos, True
        self._head(200, {"Mesos-Stream-Id": framework.stream_id, "Transfer-Encoding": "chunked"})
        while True:
            try:
                event = framework.stream.get(timeout=mesos.heartbeat_s)
            except queue.Empty:
                event = check("scheduler.Event", {"type": "HEARTBEAT"})
                if mesos.mute:
                    continue
            if event is None:
                self.wfile.write(b"0\r\n\r\n")
                return
            data = json.dumps(event, ensure_ascii=False).encode()
            record = b"%d\n%s" % (len(data), data)
            for part in (record[: (cut := len(data) % 7 + 1)], record[cut:]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def log_message(self, *_):
        pass


def _status(name, agent, state, source="SOURCE_MASTER", **more):
    status = {"task_id": {"value": name}, "state": state, "source": source, **more}
    return status | ({"agent_id": {"value": agent}} if agent else {})


def _resources(amounts):
    ports = {"name": "ports", "role": "*", "type": "RANGES"}
    return [
        {"name": name, "role": role, "type": "SCALAR", "scalar": {"value": float(value)}}
        for (name, role), value in amounts.items()
    ] + [ports | {"ranges": {"range": [{"begin": 31000, "end": 32000}]}}]


def _agent_info(agent):
    attributes = [
        {"name": name, "type": "TEXT", "text": {"value": value}}
        if isinstance(value, str)
        else {"name": name, "type": "SCALAR", "scalar": {"value": float(value)}}
        for name, value in agent.attributes.items()
    ]
    return {"id": {"value": agent.id}, "hostname": f"host-{agent.id}", "attributes": attributes}


def _capabilities(framework_info):
    return {each["type"] for each in framework_info.get("capabilities", ())}


def _signal_tree(process, number):
    if process and process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            for each in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
