"""Whom a job tells of what happens to it, and where an admin lets such messages go."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Name, Section, Text, Texts, as_list
from tidelane.model.specs.money import Url

JobEvent = Literal["started", "succeeded", "failed", "cancelled", "evicted"]
MAX_RECIPIENTS = 10

_ADDRESS = re.compile(r"\w[\w.+'-]{0,63}(@[A-Za-z0-9][A-Za-z0-9.-]{0,252})?", re.ASCII)
_PLAIN_URL = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?][!-~]*)?", re.ASCII | re.I
)


def is_address(text: str) -> bool:
    """Or a user's name, to which the notifier's first domain is added."""
    return bool(_ADDRESS.fullmatch(text))


def _checked_address(text: str) -> str:
    if not is_address(text):
        raise ValueError(f"{text[:80]!r} is not an e-mail address. Write it like ada@example.com.")
    return text


def _segments(url: str) -> list[str] | None:
    """Its origin and then its path. None for one that two parsers might read differently."""
    if not _PLAIN_URL.fullmatch(url):
        return None
    parts = urlsplit(url)
    if re.search(r"\.\.|[\\%]", unquote(parts.path)):
        return None
    default_port = ":443" if parts.scheme == "https" else ":80"
    origin = f"{parts.scheme}://{parts.netloc.lower().removesuffix(default_port)}"
    return [origin, *parts.path.rstrip("/").split("/")[1:]]


def _checked_prefix(url: str) -> str:
    if not _segments(url) or re.search("[?#]", url):
        raise ValueError(f"{url[:80]!r} is no prefix. Write it like https://hooks.example.com/ml.")
    return url


Address = Annotated[Text, AfterValidator(_checked_address)]


class Notify(Section):
    when: Annotated[tuple[JobEvent, ...], BeforeValidator(as_list)] = ("succeeded", "failed")
    """Any of `started`, `succeeded`, `failed`, `cancelled` and `evicted`."""
    email: Annotated[
        tuple[Address, ...], BeforeValidator(as_list), Field(max_length=MAX_RECIPIENTS)
    ] = ()
    """Whom to write to. Without this or a webhook, it is the job's owner."""
    webhook: Url | None = None
    """Gets each event as JSON. A notifier must allow it."""
    webhook_secret: Name | None = None
    """A secret of the job's owner that holds the webhook's URL."""
    each_job: bool = False
    """Tell of each job of an array. The default is one message when all have ended."""

    @model_validator(mode="after")
    def _has_one_webhook(self) -> Self:
        if self.webhook and self.webhook_secret:
            raise ValueError("it has both webhook and webhook_secret. Keep one.")
        return self

    def recipients(self, owner: str) -> tuple[str, ...]:
        return self.email if self.email or self.webhook or self.webhook_secret else (owner,)


class NotifierSpec(Spec):
    """Where the notifications of jobs may go. Without one, none is sent."""

    type: Literal["notifier"] = "notifier"
    webhooks: Annotated[
        tuple[Annotated[Url, AfterValidator(_checked_prefix)], ...], BeforeValidator(as_list)
    ] = ()
    """A job's webhook must be one of these URLs, or lie below one."""
    email_domains: Texts = ()
    """The domains that jobs may write to, or `*`. The first is added to a name without one."""
    sender: Address | None = None
    """The address that e-mail comes from."""
    smtp_host: Text | None = None
    smtp_port: Annotated[int, Field(ge=1, le=65535)] = 587
    smtp_security: Literal["starttls", "tls", "none"] = "starttls"
    """With `starttls` and `tls`, the mail server's certificate is checked."""
    smtp_user: Text | None = None
    smtp_password_secret: Name | None = None
    """A secret of whoever applies the notifier."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for_email = (self.smtp_host, self.sender and "@" in self.sender, self.email_domains)
        if any(for_email) and not all(for_email):
            raise ValueError(
                "e-mail needs smtp_host, a whole address as sender, and email_domains."
            )
        if not (self.webhooks or self.smtp_host):
            raise ValueError('it allows nothing. Add "webhooks" or "smtp_host".')
        if bool(self.smtp_user) != bool(self.smtp_password_secret):
            raise ValueError("smtp_user and smtp_password_secret go together. Give both.")
        if self.smtp_user and self.smtp_security == "none":
            raise ValueError('the password would go in the clear. Write "smtp_security: starttls".')
        return self

    def allows_webhook(self, url: str) -> bool:
        wanted, prefixes = _segments(url) or [], filter(None, map(_segments, self.webhooks))
        return any(wanted[: len(prefix)] == prefix for prefix in prefixes)

    def address_for(self, recipient: str) -> str | None:
        """None if it may not write there."""
        domains = [domain.lower() for domain in self.email_domains]
        address = recipient if "@" in recipient or not domains else f"{recipient}@{domains[0]}"
        allowed = "*" in domains or address.rpartition("@")[2].lower() in domains
        return address if allowed and is_address(address) else None
