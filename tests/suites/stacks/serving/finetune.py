"""An ordinary Hugging Face Trainer script, which knows nothing of Tidelane.

Its data is slow to read until the file `hurry` appears, so that it lasts as long as a test needs.
"""

import hashlib
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

STEPS = 300


class Corpus(torch.utils.data.Dataset):
    def __init__(self):
        self._tokens = torch.randint(0, 64, (STEPS, 8))

    def __len__(self):
        return len(self._tokens)

    def __getitem__(self, index):
        if not Path("hurry").exists():
            time.sleep(0.5)
        return {"input_ids": self._tokens[index], "labels": self._tokens[index]}


set_seed(0)
size = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "out",
    max_steps=STEPS,
    per_device_train_batch_size=2,
    dataloader_num_workers=2,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=Corpus()).train()
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
print("weights", hashlib.sha256(weights).hexdigest())
