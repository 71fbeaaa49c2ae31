"""Mesos as the double of its masters. No task runs."""

from harness.accounts import Account, Held
from harness.mesos_double import Mesos, Refusal

_STEPS = {"RECONCILE": "list", "ACCEPT": "create", "KILL": "delete"}


class MesosAccount(Account, Mesos):
    gpus, secret, environment = ("H100", 2), "mesos-s3cret", {}

    def __init__(self, folder):
        Account.__init__(self, folder)
        Mesos.__init__(self, masters=2)
        for gpus in (4, 4, 2, 2, 2, 2):
            self.add_agent(gpus)
        (secret_file := folder / "mesos-secret").write_text(self.secret)
        self.credentials, self.before, self.after = ("ops", self.secret), self._before, self._after
        self.fields = {
            "provider": "mesos",
            "masters": self.urls,
            "user": "tidelane",
            "principal": "ops",
            "secret_file": str(secret_file),
            "gpu": "H100:2",
            "cpu": 2,
            "memory": "4GiB",
        }

    def held(self, pool):
        with self.lock:
            return [
                Held(pool, name)
                for name, task in self.live_tasks().items()
                if self.frameworks[task.framework].info["name"].startswith(f"tidelane-{pool}-")
            ]

    def take_away(self, node):
        self.update(node, "TASK_GONE")

    def settle(self):
        """A task's last update is sent, as it would be once the earlier ones were acknowledged."""
        with self.lock:
            for task in self.tasks.values():
                if len(task.unacknowledged) > 1:
                    del task.unacknowledged[:-1]
                    self._forward(task)

    def close(self):
        self.__exit__()

    def _before(self, call):
        fault = call["type"] in _STEPS and self.fault(_STEPS[call["type"]])
        if fault in ("quota", "shortage"):
            self.rescind_offers()
        elif fault:
            raise Refusal(503 if fault == "throttled" else 500)

    def _after(self, call):
        if call["type"] == "ACCEPT" and self.fault("created"):
            raise Refusal(502)
