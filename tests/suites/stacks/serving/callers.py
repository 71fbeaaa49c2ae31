"""callers.py URL: the `openai` client in bursts, until the file `enough` appears.

As in Azure's public traces of LLM traffic, arrivals come in clumps with long gaps between them,
and lengths have a long tail. All are drawn from a seed. Each answer is a line of JSON.
"""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

MEAN_GAP_S, GAP_VARIATION = 1.0, 2.0
"""A Poisson process would have a coefficient of variation of 1."""

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ["TOKEN"], max_retries=0)


def call(prompt_words, tokens, stream):
    messages = [{"role": "user", "content": "tide " * prompt_words}]
    try:
        answer = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=tokens, stream=stream
        )
        if stream:
            text = "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        else:
            text = answer.choices[0].message.content
        outcome = {"asked": tokens, "got": text.split().count("tide")}
    except Exception as error:
        outcome = {"asked": tokens, "got": repr(error)}
    os.write(1, json.dumps(outcome).encode() + b"\n")


draw = random.Random(14)
with ThreadPoolExecutor(32) as pool:
    for _ in range(2000):
        if Path("enough").exists():
            break
        prompt_words = min(1 + int(draw.lognormvariate(4, 1)), 400)
        tokens = min(1 + int(draw.lognormvariate(2, 0.8)), 60)
        pool.submit(call, prompt_words, tokens, stream=draw.random() < 0.5)
        time.sleep(draw.gammavariate(GAP_VARIATION**-2, MEAN_GAP_S * GAP_VARIATION**2))
