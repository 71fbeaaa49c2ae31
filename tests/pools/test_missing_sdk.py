import sys
from pathlib import Path

import pytest

from tidelane.model.errors import TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.provider import ProviderContext, open_provider


@pytest.mark.parametrize(("provider", "package"), [("ec2", "boto3"), ("azure", "azure.identity")])
def test_a_server_without_a_clouds_sdk_names_the_extra(provider, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    spec = parse_spec({"type": "pool", "name": "burst", "provider": provider})

    with pytest.raises(TidelaneError, match=rf'Install "tidelane\[{provider}\]"'):
        open_provider(spec, ProviderContext("c1", "https://head", Path(), str, lambda: None))
