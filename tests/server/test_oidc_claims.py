"""Claims in the forms that Google and Entra document. The identity suite covers signatures."""

import pytest

from tidelane.model.errors import Forbidden, Unauthenticated
from tidelane.model.specs.parsing import parse_spec
from tidelane.server.auth.claims import identity_from

GOOGLE = "https://accounts.google.com"
ENTRA = "https://login.microsoftonline.com/00000000-0000-0000-0000-000000000001/v2.0"
ADA = {"email": "ada@example.com"}
AT_WORK = {**ADA, "email_verified": True, "hd": "example.com"}
STRANGERS = [
    {"email": "eve@gmail.com", "email_verified": True},
    {"email": "eve@other.example", "email_verified": True, "hd": "other.example"},
    {"email": "bot@project.iam.gserviceaccount.com", "email_verified": True},
]


def role(issuer, claims, **fields):
    spec = {"type": "oidc", "name": "sso", "issuer": issuer, "audience": "tidelane", **fields}
    return identity_from(parse_spec(spec), claims).role


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_star_does_not_admit_everybody_who_has_a_google_account(stranger):
    with pytest.raises(Forbidden, match="required_claims"):
        role(GOOGLE, stranger, viewers="*")
    assert role(GOOGLE, stranger, viewers="*", members=stranger["email"]) == "member"


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_required_claim_narrows_the_star_to_one_organization(stranger):
    fields = {"members": "*", "required_claims": {"hd": "example.com"}}

    assert role(GOOGLE, AT_WORK, **fields) == "member"
    with pytest.raises(Forbidden, match="claim hd"):
        role(GOOGLE, stranger, **fields)


@pytest.mark.parametrize(
    ("issuer", "doubtful", "vouched"),
    [
        (GOOGLE, {**ADA, "email_verified": True}, AT_WORK),
        (ENTRA, ADA, {**ADA, "xms_edov": True}),
        (ENTRA, {**ADA, "xms_edov": False}, {**ADA, "xms_edov": "1"}),
    ],
)
def test_an_address_counts_only_if_the_provider_vouches_for_it(issuer, doubtful, vouched):
    with pytest.raises(Unauthenticated, match="does not vouch"):
        role(issuer, doubtful, admins=ADA["email"])
    assert role(issuer, vouched, admins=ADA["email"]) == "admin"
    assert role(issuer, doubtful, admins=ADA["email"], trust_email=True) == "admin"


@pytest.mark.parametrize("overage", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
def test_a_user_whose_groups_were_left_out_is_told_so_and_not_demoted(overage):
    claims, fields = {"oid": "a1", **overage}, {"user_claim": "oid", "viewers": "*"}

    with pytest.raises(Forbidden, match="too many groups"):
        role(ENTRA, claims, admins="group:ops", **fields)
    assert role(ENTRA, claims, admins=["group:ops", "a1"], **fields) == "admin"
