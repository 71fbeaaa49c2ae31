"""Who is trusted to say who a caller is, and what members may do beyond the ordinary."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Name, Nanoseconds, Section, Text, Texts
from tidelane.model.specs.money import Url
from tidelane.model.units import DAY


def check_secure(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and parts.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise ValueError(f"signing keys from {url} could be forged on the way. Use https.")
    return url


class GrantSpec(Spec):
    type: Literal["grant"] = "grant"
    to: Texts
    """Users, groups as `group:NAME`, or `*` for every member."""
    queue: Name | None = None
    """The one queue that it holds for. The default is every queue."""
    online: bool = False
    """Whether they may run work in the online tier, as services do."""
    priority: Annotated[int, Field(ge=0, le=10**9, strict=True)] = 0
    """The highest priority that they may ask for."""


class LoginSettings(Section):
    """How `tidelane login` and the dashboard sign in through a provider."""

    client_secret: Name | None = None
    """A secret of whoever applies the spec that holds the client's. A public client has none."""
    redirect_url: Url | None = None
    """The server's `/login/callback` as browsers reach it. The default is at its advertised URL."""
    scopes: Texts = ("email", "profile")
    """To ask for beside `openid`, and beside `offline_access` where the provider offers that."""
    lifetime: Annotated[Nanoseconds, Field(gt=0)] = 7 * DAY
    """The longest that a login is refreshed."""


class OidcSpec(Spec):
    type: Literal["oidc"] = "oidc"
    issuer: Annotated[Url, AfterValidator(check_secure)]
    """The provider's URL, exactly as its tokens give it in `iss`."""
    audience: Text
    """The client id that a token must have been issued for."""
    user_claim: Text = "email"
    trust_email: bool = False
    """Accept an address that Entra or Google does not vouch for. Its holder may have chosen it."""
    required_claims: dict[Text, Texts] = Field(default_factory=dict)
    """Claims that a token must have, each with the values allowed, such as `hd: example.com`."""
    groups_claim: Text = "groups"
    """The claim that lists the user's groups. Dots reach into nested claims."""
    admins: Texts = ()
    """Users, groups as `group:NAME`, or `*`. Who is in none of the three lists is turned away."""
    members: Texts = ()
    viewers: Texts = ()
    login: LoginSettings | None = None
    """Offers `tidelane login`, and a button on the dashboard. `{}` takes every default."""
