"""One small training run for each way of using PyTorch that an offload could harm.

It adds the time of each step to the file `steps`. When `finish` appears it trains again from the
start for as many steps, and fails unless both runs end with the same bits. On SIGTERM it only
sets a flag, as most frameworks do, and saves `checkpoint.pt` after the step.
"""

import argparse
import gc
import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

STEP_S = 0.02
TOKENS = 64


class Run:
    def __init__(self, options: argparse.Namespace, is_over: Callable[[int], bool]) -> None:
        torch.manual_seed(0)
        self.device: str = options.device
        self.on_gpu = self.device == "cuda"
        self.width = 1024 if self.on_gpu else 32
        self._hidden = max(int(options.gib * 2**30) // (8 * self.width), self.width)
        self.steps, self._is_over = 0, is_over

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(self.width, self._hidden, device=self.device),
            nn.GELU(),
            nn.Linear(self._hidden, self.width, device=self.device),
        )

    def stepped(self) -> bool:
        """Returns whether to stop."""
        self.steps += 1
        return self._is_over(self.steps)

    def batches(self) -> Iterator[torch.Tensor]:
        while True:
            yield torch.randn(8, self.width).to(self.device)
            if self.stepped():
                return

    def fit(self, model: Any, after_step: Callable[[], object] = lambda: None) -> list[Any]:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        for inputs in self.batches():
            optimizer.zero_grad()
            loss_of(model, inputs).backward()
            optimizer.step()
            after_step()
        return list(model.parameters())


def loss_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return (model(inputs).float() - inputs.roll(1, 1)).pow(2).mean()


def eager(run: Run) -> Iterable[torch.Tensor]:
    return run.fit(run.model())


def compiled(run: Run) -> Iterable[torch.Tensor]:
    # On the CPU, Inductor would need a C++ compiler and a minute.
    return run.fit(torch.compile(run.model(), backend="inductor" if run.on_gpu else "aot_eager"))


def mixed_precision(run: Run) -> Iterable[torch.Tensor]:
    model, scaler = run.model(), torch.amp.GradScaler(run.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for inputs in run.batches():
        optimizer.zero_grad()
        with torch.autocast(run.device, torch.float16):
            loss = loss_of(model, inputs)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def ddp(run: Run) -> Iterable[torch.Tensor]:
    _form_a_world_of_one(run)
    return run.fit(nn.parallel.DistributedDataParallel(run.model()))


def fsdp(run: Run) -> Iterable[torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _form_a_world_of_one(run)
    model = run.model()
    fully_shard(model, mesh=init_device_mesh(run.device, (1,)))
    return [weights.detach().to_local() for weights in run.fit(model)]


def cuda_graph(run: Run) -> Iterable[torch.Tensor]:
    """The graph keeps a running average of the weights, through their addresses."""
    model, graph = run.model(), torch.cuda.CUDAGraph()
    weights = model[0].weight.detach()
    average = torch.zeros_like(weights).lerp_(weights, 0.1)  # The kernel loads before the capture.
    with torch.cuda.graph(graph):
        average.lerp_(weights, 0.1)
    return [*run.fit(model, graph.replay), average]


def dlpack(run: Run) -> Iterable[torch.Tensor]:
    """Another library counts the steps in a tensor, through its address."""
    arrays, counts = import_module("cupy"), torch.zeros(2**20, device=run.device)
    view = arrays.from_dlpack(counts)
    return [*run.fit(run.model(), lambda: arrays.add(view, 1, out=view)), counts]


def trainer(run: Run, adapt: Callable[[Any], Any] = lambda model: model) -> Iterable[torch.Tensor]:
    import transformers

    class Stop(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= run.stepped()

    config = transformers.LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=run.width,
        intermediate_size=run.width,
        num_hidden_layers=2,
        num_attention_heads=4,
        attn_implementation="eager",
    )
    model = adapt(transformers.LlamaForCausalLM(config))
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(TOKENS, (256, 16))]
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=10**6,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not run.on_gpu,
    )
    transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Stop()]).train()
    return list(model.parameters())


def peft(run: Run) -> Iterable[torch.Tensor]:
    from peft import LoraConfig, get_peft_model

    return trainer(run, lambda model: get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")))


def lightning(run: Run) -> Iterable[torch.Tensor]:
    from lightning import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = run.model()

        def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
            return loss_of(self.model, inputs)

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.should_stop |= run.stepped()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    module = Module()
    Trainer(
        accelerator=run.device,
        devices=1,
        plugins=[LightningEnvironment()],  # Looking for a cluster would start MPI, if installed.
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(list(torch.randn(256, run.width)), batch_size=8))
    return list(module.parameters())


def _form_a_world_of_one(run: Run) -> None:
    if not dist.is_initialized():
        if run.on_gpu:
            torch.cuda.set_device(0)
        backend = "nccl" if run.on_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


STACKS: dict[str, Callable[[Run], Iterable[torch.Tensor]]] = {
    "eager": eager,
    "compile": compiled,
    "amp": mixed_precision,
    "ddp": ddp,
    "fsdp": fsdp,
    "cuda-graph": cuda_graph,
    "cupy": dlpack,
    "trainer": trainer,
    "peft": peft,
    "lightning": lightning,
}


def train(options: argparse.Namespace, is_over: Callable[[int], bool]) -> tuple[int, list[Any]]:
    gc.collect()  # An earlier run's model would count against the grant.
    run = Run(options, is_over)
    weights = [each.detach().to("cpu", copy=True) for each in STACKS[options.stack](run)]
    return run.steps, weights


def main(options: argparse.Namespace) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    if options.verify:
        steps, saved = torch.load("checkpoint.pt")
        _, undisturbed = train(options, lambda step: step >= steps)
        # Not to the bit: a job that is stopped while offloaded may end its step on the CPU.
        torch.testing.assert_close(saved, undisturbed, rtol=1e-4, atol=1e-6)
        print(steps)
        return
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))

    def is_over(step: int) -> bool:
        with open("steps", "a") as times:
            print(time.monotonic(), file=times)
        time.sleep(STEP_S)
        return bool(stopping) or Path("finish").exists()

    steps, weights = train(options, is_over)
    if stopping:
        torch.save((steps, weights), "checkpoint.pt")
        return
    _, undisturbed = train(options, lambda step: step >= steps)
    if not all(itertools.starmap(torch.equal, zip(weights, undisturbed, strict=True))):
        sys.exit(f"After {steps} steps its weights differ from an undisturbed run's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument("--gib", type=float, default=0, help="the size of the weights")
    parser.add_argument("--verify", action="store_true", help="compare checkpoint.pt with a run")
    main(parser.parse_args())
    if dist.is_initialized():
        dist.destroy_process_group()
