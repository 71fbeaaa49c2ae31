"""From the claims of a verified OpenID Connect token to a user and a role."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from tidelane.model.errors import Forbidden, Unauthenticated
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.access import OidcSpec
from tidelane.model.specs.fields import check_name

Claims = Mapping[str, Any]

GOOGLE = "https://accounts.google.com"
PUBLIC_ISSUERS = {
    GOOGLE: "hd: example.com",
    "https://token.actions.githubusercontent.com": "repository_owner: example",
    "https://gitlab.com": "namespace_path: example",
}
"""Anybody can get a token from these, for any audience. Each with a claim that narrows it."""
ENTRA_DOMAINS = (
    ".microsoftonline.com",
    ".microsoftonline.us",
    ".microsoftonline.cn",
    ".windows.net",
    ".chinacloudapi.cn",
    ".ciamlogin.com",
)


def identity_from(spec: OidcSpec, claims: Claims) -> Identity:
    user = _user(spec, claims)
    for name, allowed in spec.required_claims.items():
        if not set(allowed).intersection(_values(claims, name)):
            raise Forbidden(
                f"oidc/{spec.name} requires another value of the claim {name} than {user} has. "
                "Sign in with your organization's account."
            )
    identity = Identity(user, Role.VIEWER, _values(claims, spec.groups_claim))
    open_to_anybody = spec.issuer in PUBLIC_ISSUERS and not spec.required_claims
    roles = {Role.ADMIN: spec.admins, Role.MEMBER: spec.members, Role.VIEWER: spec.viewers}
    for role, names in roles.items():
        if identity.among([name for name in names if not (open_to_anybody and name == "*")]):
            return replace(identity, role=role)
        if _groups_left_out(spec, claims) and any(name.startswith("group:") for name in names):
            raise Forbidden(
                f"{user} is in too many groups, so the provider left them out of the token. Ask an "
                "admin to have it send only the groups that are assigned to the application."
            )
    if open_to_anybody and any("*" in names for names in roles.values()):
        raise Forbidden(
            f'anybody can get a token from {spec.issuer}, so "*" admits nobody. Ask an admin to '
            f'add "required_claims: {{{PUBLIC_ISSUERS[spec.issuer]}}}" to oidc/{spec.name}.'
        )
    raise Forbidden(f"{user} has no role here. Ask an admin to add you to oidc/{spec.name}.")


def _user(spec: OidcSpec, claims: Claims) -> str:
    user = _claim(claims, spec.user_claim)
    if not isinstance(user, str):
        raise Unauthenticated(
            f'the OIDC token has no claim "{spec.user_claim}". Ask for its scope.'
        )
    try:
        check_name(user)
    except ValueError as error:
        raise Unauthenticated(f"the OIDC claim {spec.user_claim}: {error}") from None
    if spec.user_claim == "email":
        _check_address(spec, claims, user)
    return user


def _check_address(spec: OidcSpec, claims: Claims, address: str) -> None:
    if "false" in _values(claims, "email_verified"):
        raise Unauthenticated(f"the provider has not verified {address}. Verify it there first.")
    if spec.trust_email:
        return
    if (urlsplit(spec.issuer).hostname or "").endswith(ENTRA_DOMAINS):
        if not {"true", "1"}.intersection(_values(claims, "xms_edov")):
            raise Unauthenticated(
                f"Entra does not vouch for {address}. Ask an admin to add the optional claim "
                f'xms_edov to the application, or to set "user_claim: oid" in oidc/{spec.name}.'
            )
    # A personal account keeps the address that it was opened with, whoever has that address now.
    elif spec.issuer == GOOGLE and not (
        claims.get("hd") or address.endswith(("@gmail.com", ".gserviceaccount.com"))
    ):
        raise Unauthenticated(
            f"this is a personal Google account, so Google does not vouch for {address}. Sign in "
            f'with a Workspace account, or ask an admin for "trust_email" in oidc/{spec.name}.'
        )


def _groups_left_out(spec: OidcSpec, claims: Claims) -> bool:
    """Entra sends a pointer or a flag in place of more than 200 groups."""
    flagged = spec.groups_claim == "groups" and claims.get("hasgroups")
    return bool(flagged or _claim(claims, f"_claim_names.{spec.groups_claim}"))


def _values(claims: Claims, path: str) -> tuple[str, ...]:
    found = _claim(claims, path)
    listed = found if isinstance(found, list) else [] if found in (None, "") else [found]
    return tuple(str(value).lower() if isinstance(value, bool) else str(value) for value in listed)


def _claim(claims: Claims, path: str) -> Any:
    if path in claims:
        return claims[path]
    outer, _, inner = path.partition(".")
    return _claim(claims[outer], inner) if isinstance(claims.get(outer), Mapping) else None
