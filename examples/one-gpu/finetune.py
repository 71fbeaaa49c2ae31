"""finetune.py MODEL: an ordinary Hugging Face Trainer script. It does not import Tidelane.

It teaches the model sums, so that there is no data set to download.
"""

import sys
import tempfile

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.pad_token = tokenizer.eos_token
sums = [tokenizer(f"{a} + {b} = {a + b}") for a in range(100) for b in range(100)]

Trainer(
    model=AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32"),
    args=TrainingArguments(
        output_dir=f"{tempfile.gettempdir()}/finetune-sums",
        max_steps=100_000,
        per_device_train_batch_size=4,
        optim="adafactor",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=sums,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()
