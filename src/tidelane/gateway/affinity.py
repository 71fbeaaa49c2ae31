"""Recognising a conversation, so that it returns to the replica that has its prefix cached."""

from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

PREFIX_BYTES = 1024
"""Plain prompts that agree in so many bytes count as one conversation."""
MAX_CONVERSATIONS = 50_000


class Conversation(NamedTuple):
    key: bytes
    may_be_cached: bool
    """False for a first turn, since many callers may open with the same words."""

    def rank(self, allocation: str) -> bytes:
        """Rendezvous hashing: gateways that share no memory still rank replicas alike."""
        return blake2b(allocation.encode(), key=self.key, digest_size=8).digest()


class _Message(Struct):
    role: str = ""
    content: Raw = Raw()


class _Body(Struct):
    model: Raw = Raw()
    prompt_cache_key: str | None = None
    messages: list[_Message] = []
    prompt: Raw = Raw()


_DECODER = msgspec.json.Decoder(_Body)


def conversation_of(body: bytes) -> Conversation | None:
    """A chat is known by its messages up to the user's first, which every later turn repeats."""
    if not body:
        return None
    try:
        fields = _DECODER.decode(body)
    except (ValueError, RecursionError):
        return None
    key = blake2b(fields.model, digest_size=16)
    if fields.prompt_cache_key:
        key.update(fields.prompt_cache_key.encode())
        return Conversation(key.digest(), True)
    for turn, message in enumerate(fields.messages, 1):
        key.update(message.content)
        if message.role == "user":
            return Conversation(key.digest(), turn < len(fields.messages))
    if len(fields.prompt) > PREFIX_BYTES:
        key.update(memoryview(fields.prompt)[:PREFIX_BYTES])
        return Conversation(key.digest(), True)
    return None


class AffinityTable:
    """The replica that each recent conversation last went to."""

    def __init__(self) -> None:
        self._allocations: OrderedDict[bytes, str] = OrderedDict()

    def get(self, conversation: Conversation) -> str | None:
        return self._allocations.get(conversation.key) if conversation.may_be_cached else None

    def remember(self, conversation: Conversation, allocation: str) -> None:
        self._allocations[conversation.key] = allocation
        self._allocations.move_to_end(conversation.key)
        if len(self._allocations) > MAX_CONVERSATIONS:
            self._allocations.popitem(last=False)
