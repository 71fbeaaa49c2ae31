"""A double for vLLM 0.35: it sizes itself and sleeps as that does, on the cards of `ledger`."""

import argparse
import os
import time
from types import SimpleNamespace

from ledger import Context
from server_double import ACTIVATIONS_MIB, WEIGHTS_MIB, load_plugins, load_weights, serve

MARGIN_MIB = 1024


class EngineArgs:
    def create_engine_config(self):
        return SimpleNamespace(cache_config=self, model_config=self)


class WorkerWrapperBase:
    def __init__(self, vllm_config):
        self.vllm_config, self.context = vllm_config, Context()
        self.model_runner = SimpleNamespace(model_memory_usage=WEIGHTS_MIB << 20)

    def load_and_profile(self):
        cache, context = self.vllm_config.cache_config, self.context
        free_before_mib = context.free_mib
        load_weights(context)
        if cache.kv_cache_memory_bytes:
            return cache.kv_cache_memory_bytes >> 20
        assert free_before_mib >= context.free_mib, "Error in memory profiling."
        requested_mib = int(context.total_mib * (cache.gpu_memory_utilization or 1.0))
        consumed_mib = free_before_mib - context.free_mib + ACTIVATIONS_MIB
        return min(requested_mib - consumed_mib, context.free_mib - ACTIVATIONS_MIB - MARGIN_MIB)

    def initialize_from_config(self, cache_mib):
        assert cache_mib > 0, "No available memory for the cache blocks."
        self.context.allocate(cache_mib + ACTIVATIONS_MIB)
        self.pooled_mib = WEIGHTS_MIB + cache_mib + ACTIVATIONS_MIB


class Server:
    def __init__(self, arguments):
        self._can_sleep = arguments.enable_sleep_mode
        self._worker = WorkerWrapperBase(arguments.create_engine_config())
        self._worker.initialize_from_config(self._worker.load_and_profile())
        self._sleeping, self._working, self._calls = False, False, []

    def answer(self, method, path, _body):
        route = (method, path) if os.environ.get("VLLM_SERVER_DEV_MODE") else None
        status = 200
        if route == ("GET", "/is_sleeping"):
            return 200, {"is_sleeping": self._sleeping}
        if route == ("GET", "/server_info?config_format=json"):
            return 200, {"vllm_config": {"model_config": {"enable_sleep_mode": self._can_sleep}}}
        if route in (("POST", "/sleep?level=1"), ("POST", "/wake_up")):
            self._calls.append(path + " while working" * self._working)
            if (status := int(os.environ.get("SLEEP_STATUS", 200))) == 200:
                self._set_sleeping(path != "/wake_up")
        elif self._sleeping:
            self._calls.append(f"{path} while asleep")
        elif path == "/v1/slow":
            self._working = True
            print("working", flush=True)
            time.sleep(0.5)
            self._working = False
        return status, {"pid": os.getpid(), "calls": self._calls}

    def _set_sleeping(self, sleeping):
        """Without its flag it says that it sleeps, and keeps its memory."""
        if self._can_sleep and sleeping != self._sleeping:
            move = self._worker.context.free if sleeping else self._worker.context.allocate
            move(self._worker.pooled_mib)
        self._sleeping = sleeping


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--kv-cache-memory-bytes", type=int)
    parser.add_argument("--enable-sleep-mode", action="store_true")
    modules = {
        "vllm.engine.arg_utils": {"EngineArgs": EngineArgs},
        "vllm.v1.worker.worker_base": {"WorkerWrapperBase": WorkerWrapperBase},
    }
    load_plugins("vllm.general_plugins", "VLLM_PLUGINS", modules)
    serve(Server(parser.parse_args(namespace=EngineArgs())).answer)
