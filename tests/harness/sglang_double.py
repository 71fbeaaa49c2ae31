"""A double for SGLang 1.0: it sizes itself and sleeps as that does, on the cards of `ledger`."""

import argparse
import os

from ledger import Context
from server_double import ACTIVATIONS_MIB, WEIGHTS_MIB, load_plugins, load_weights, serve


class ServerArgs:
    def resolve_once(self):
        self.mem_fraction_static = self.mem_fraction_static or 0.87
        self._resolution_finished = True


class Server:
    def __init__(self, arguments):
        arguments.resolve_once()
        self._arguments, self._context = arguments, Context()
        slack_mib = int(self._context.free_mib * (1 - arguments.mem_fraction_static))
        load_weights(self._context)
        cache_mib = self._context.free_mib - slack_mib
        assert cache_mib > 0, "Not enough memory. Please try to increase --mem-fraction-static."
        self._context.allocate(cache_mib + ACTIVATIONS_MIB)
        self._static_mib = WEIGHTS_MIB + cache_mib
        self._released, self._has_weights, self._calls = False, True, []

    def answer(self, _method, path, body):
        if path == "/server_info":
            states = [{"memory_usage": {"weight": WEIGHTS_MIB / 1024}}]
            return 200, vars(self._arguments) | {"internal_states": states}
        if path in ("/release_memory_occupation", "/resume_memory_occupation"):
            if not body:
                return 422, None
            self._calls.append(path)
            self._set_released(path.startswith("/release"))
        elif path == "/health" and os.getenv("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") != "false":
            self._calls.append("a token for /health")
        return 200, {"pid": os.getpid(), "calls": self._calls, "has_weights": self._has_weights}

    def _set_released(self, released):
        if self._arguments.enable_memory_saver and released != self._released:
            (self._context.free if released else self._context.allocate)(self._static_mib)
            self._has_weights &= self._arguments.enable_weights_cpu_backup
        self._released = released


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--mem-fraction-static", type=float)
    parser.add_argument("--enable-memory-saver", action="store_true")
    parser.add_argument("--enable-weights-cpu-backup", action="store_true")
    modules = {"sglang.srt.server_args": {"ServerArgs": ServerArgs}}
    load_plugins("sglang.srt.plugins", "SGLANG_PLUGINS", modules)
    serve(Server(parser.parse_args(namespace=ServerArgs())).answer)
