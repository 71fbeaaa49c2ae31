"""An ordinary Trainer script: 14 steps, 4 to an epoch, with dropout, workers and accumulation."""

import os
import sys
import time

import progress
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        progress.stepped(state.global_step)


transformers.set_seed(0)
sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
if "--slowly" in sys.argv:
    model.register_forward_hook(lambda *_: time.sleep(1.5))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 64, (16, 8)).tolist()]
resumes_itself = "--resumes-itself" in sys.argv
os.makedirs("output", exist_ok=True)
arguments = transformers.TrainingArguments(
    "output",
    max_steps=14,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    dataloader_num_workers=2,
    save_strategy="steps" if resumes_itself else "no",
    save_steps=5,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("output") if resumes_itself else None)
progress.finished(model)
