"""One attempt to deliver a notification. Failures are worded without URLs, which may be secret."""

import html
import smtplib
import ssl
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formatdate
from http import HTTPStatus

import aiohttp

from tidelane.host.outbound import session_for
from tidelane.model.records import Notification
from tidelane.model.specs.notify import NotifierSpec
from tidelane.model.units import SECOND

TIMEOUT_S = 10
_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class NotDelivered(Exception):
    def __init__(self, cause: str, *, for_good: bool = False) -> None:
        super().__init__(cause)
        self.for_good = for_good


async def post_webhook(url: str, notification: Notification) -> None:
    message = {
        "id": notification.id,
        "event": notification.event,
        "time": notification.time_ns / SECOND,
        # Chat services show this field, and read <...> in it as a link or a mention.
        "text": html.escape(_sentence(notification), quote=False),
        "job": {
            "id": notification.job,
            "name": notification.name,
            "owner": notification.owner,
            "queue": notification.queue,
            "reason": notification.reason,
            "exit_code": notification.exit_code,
        },
    }
    try:
        async with (
            session_for(url, TIMEOUT_S) as session,
            session.post(url, json=message, allow_redirects=False) as answer,
        ):
            status = answer.status
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise NotDelivered(f"it could not be reached ({type(error).__name__})") from None
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        for_good = status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRY_LATER
        raise NotDelivered(f"it answered with status {status}", for_good=for_good)


def send_email(notifier: NotifierSpec, password: str, to: str, notification: Notification) -> None:
    """Blocks."""
    try:
        with _connect(notifier) as server:
            if notifier.smtp_security == "starttls":
                server.starttls(context=ssl.create_default_context())
            if notifier.smtp_user:
                server.login(notifier.smtp_user, password)
            server.send_message(_email(notifier.sender or "", to, notification))
    except smtplib.SMTPRecipientsRefused as refusal:
        [(code, _)] = refusal.recipients.values()
        cause = f"the mail server refused {to} with code {code}"
        raise NotDelivered(cause, for_good=code >= 500) from None
    except (OSError, ValueError) as error:
        raise NotDelivered(f"the mail server did not take it: {error}") from None


def _connect(notifier: NotifierSpec) -> smtplib.SMTP:
    host, port = notifier.smtp_host or "", notifier.smtp_port
    if notifier.smtp_security == "tls":
        return smtplib.SMTP_SSL(host, port, timeout=TIMEOUT_S, context=ssl.create_default_context())
    return smtplib.SMTP(host, port, timeout=TIMEOUT_S)


def _email(sender: str, to: str, notification: Notification) -> MIMEText:
    job = notification.job
    lines = [_sentence(notification), "", f"tidelane describe {job}", f"tidelane logs {job}", ""]
    message = MIMEText("\n".join(lines), "plain", "utf-8")
    # Always encoded, or a name that looks like an encoded word would be decoded as one.
    message["Subject"] = Header(_headline(notification), "utf-8", header_name="Subject").encode()
    message["From"], message["To"] = sender, to
    message["Date"] = formatdate(notification.time_ns / SECOND)
    message["Message-ID"] = f"<{notification.id}@{sender.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    return message


def _headline(notification: Notification) -> str:
    name = notification.slurm_name or notification.name
    one_line = "".join(character if character.isprintable() else " " for character in name)
    was = "was " if notification.event in ("cancelled", "evicted") else ""
    return f"Job {one_line} ({notification.job}) {was}{notification.event}"


def _sentence(notification: Notification) -> str:
    return ": ".join(filter(None, (_headline(notification), notification.reason))) + "."
