"""customer.py URL KEY SCENE MODEL: the makers' clients at the gateway. It prints what it saw."""

import json
import sys

import openai

url, key, scene, model = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
MESSAGES = [{"role": "user", "content": "tide tide tide"}]


def chat(tokens, **options):
    return client.chat.completions.create(
        model=model, messages=MESSAGES, max_tokens=tokens, temperature=0, **options
    )


def words(chunks):
    return len("".join(chunk.choices[0].delta.content or "" for chunk in chunks).split())


def every_kind():
    whole = chat(5)
    *asked, last = chat(7, stream=True, stream_options={"include_usage": True})
    unasked = list(chat(11, stream=True))
    completion = client.completions.create(
        model=model, prompt="tide", max_tokens=13, temperature=0, stream=True
    )
    return {
        "models": [each.id for each in client.models.list()],
        "words": [
            len(whole.choices[0].message.content.split()),
            words(asked),
            words(unasked),
            len("".join(chunk.choices[0].text for chunk in completion).split()),
        ],
        "usage": [whole.usage.completion_tokens, last.usage.completion_tokens],
        "unasked usage": [chunk.usage for chunk in unasked if chunk.usage],
    }


def other_formats():
    import anthropic

    claude = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
    usages, cached = [], 0
    for name in model.split(","):
        *_, last = client.responses.create(
            model=name, input="tide", max_output_tokens=17, temperature=0, stream=True
        )
        with claude.messages.stream(
            model=name, messages=MESSAGES, max_tokens=3, extra_body={"temperature": 0}
        ) as stream:
            message = stream.get_final_message()
        usages += [last.response.usage, message.usage]
        cached += message.usage.cache_read_input_tokens or 0
    return [sum(u.input_tokens for u in usages) + cached, sum(u.output_tokens for u in usages)]


def cancel():
    with chat(400 if model == "tiny" else 30_000, stream=True) as stream:
        return words(next(stream) for _ in range(10))


def refusals():
    seen = []
    for name in ("no-such-model", model, model):
        try:
            client.chat.completions.create(model=name, messages=MESSAGES, max_tokens=1)
        except openai.APIStatusError as error:
            seen.append([type(error).__name__, error.code, bool(error.request_id)])
    return seen


print(json.dumps(globals()[scene]()))
