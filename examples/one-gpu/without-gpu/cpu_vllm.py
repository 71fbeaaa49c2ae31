"""vLLM 0.32, as its makers ship it, with a worker that needs no GPU.

The HTTP server, tokenizer, engine, scheduler, plugins and sleep routes are real. The forward pass
is not: every token is the same word. Nor is any memory freed.
"""

import time
from types import SimpleNamespace

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import worker_base

WEIGHTS_BYTES = 1 << 30
TOKEN_S = 0.01
PROMPT_TOKEN_S = 0.001

worker_base.get_current_attn_backends = lambda _config: [CPUAttentionBackend]
CpuPlatform.is_sleep_mode_available = lambda _self: True


class Worker(worker_base.WorkerBase):
    def _nothing(self, *_, **__):
        pass

    init_device = initialize_from_config = reset_encoder_cache = update_max_model_len = _nothing
    sleep = wake_up = shutdown = synchronize_device = _nothing

    def load_model(self, **_):
        self._prompt_lengths = {}
        self.model_runner = SimpleNamespace(model_memory_usage=WEIGHTS_BYTES)

    def get_kv_cache_spec(self):
        shape = {"block_size": self.cache_config.block_size, "num_kv_heads": 1, "head_size": 64}
        return {"model.layers.0.attn": FullAttentionSpec(**shape, dtype=torch.float32)}

    def determine_available_memory(self):
        print(f"worker's fraction {self.cache_config.gpu_memory_utilization}", flush=True)
        return 64 << 20

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, batch):
        going_on, scheduled = batch.scheduled_cached_reqs, batch.num_scheduled_tokens
        computed = dict(zip(going_on.req_ids, going_on.num_computed_tokens, strict=True))
        for new in batch.scheduled_new_reqs:
            self._prompt_lengths[new.req_id] = len(new.prompt_token_ids)
            computed[new.req_id] = new.num_computed_tokens
        prompt_tokens = sum(len(new.prompt_token_ids) for new in batch.scheduled_new_reqs)
        word = self.model_config.get_vocab_size() - 1
        time.sleep(TOKEN_S + prompt_tokens * PROMPT_TOKEN_S if scheduled else 0)
        return ModelRunnerOutput(
            req_ids=list(scheduled),
            req_id_to_index={id_: index for index, id_ in enumerate(scheduled)},
            sampled_token_ids=[
                [word] if computed[id_] + count >= self._prompt_lengths[id_] else []
                for id_, count in scheduled.items()
            ],
        )


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
