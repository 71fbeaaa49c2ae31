"""Where admins let notifications go. It is checked at submission, and again at each attempt."""

from collections.abc import Sequence

from tidelane.model.errors import Problem, Refused, TidelaneError
from tidelane.model.specs.notify import NotifierSpec, Notify
from tidelane.store.secrets import Secrets


def allowed_webhook(
    notifiers: Sequence[NotifierSpec], secrets: Secrets, owner: str, url: str, secret: str
) -> str:
    """Its URL. Raises `TidelaneError`."""
    url = secrets.reveal(owner, secret).strip() if secret else url
    if not any(notifier.allows_webhook(url) for notifier in notifiers):
        raise Refused('no notifier allows that URL. See "tidelane get notifiers", or ask an admin.')
    return url


def notifier_for(notifiers: Sequence[NotifierSpec], recipient: str) -> tuple[NotifierSpec, str]:
    """The first that may write to the recipient, and the whole address."""
    for notifier in notifiers:
        if address := notifier.address_for(recipient):
            return notifier, address
    raise Refused(f"no notifier may write to {recipient}. Ask an admin to apply one.")


def check_destinations(
    notifiers: Sequence[NotifierSpec], secrets: Secrets, owner: str, notify: Notify
) -> list[str]:
    """Mail that cannot be sent is only a warning, so that a script with --mail-type still runs."""
    url, secret, warnings = notify.webhook or "", notify.webhook_secret or "", []
    if url or secret:
        try:
            allowed_webhook(notifiers, secrets, owner, url, secret)
        except TidelaneError as error:
            field = "notify.webhook" if url else "notify.webhook_secret"
            raise Refused(Problem(str(error), field)) from None
    for recipient in notify.recipients(owner):
        try:
            notifier_for(notifiers, recipient)
        except Refused as refusal:
            warnings.append(str(refusal))
    return warnings
