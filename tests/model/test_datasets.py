import pytest

from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec


def dataset(sources, **fields):
    return parse_spec({"type": "dataset", "name": "c4", "size": "1G", "sources": sources, **fields})


def test_one_location_is_a_list_of_one_source():
    spec = dataset("s3://corpus/c4")
    assert [source.kind for source in spec.sources] == ["s3"]
    assert parse_spec(spec.written()) == spec


def test_copies_outlive_a_new_price_or_mirror_but_not_a_new_version():
    [key] = dataset("s3://corpus/c4").by_key
    assert key in dataset([{"location": "s3://corpus/c4", "price": 0.09}, "hf://a/c4"]).by_key
    assert key not in dataset("s3://corpus/c4", version=2).by_key


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("gs://corpus", "not a location"),
        ("data/c4", "not a location"),
        ({"location": "/c4", "region": "eu"}, "means nothing for /c4"),
        ({"location": "s3://corpus", "endpoint": "https://me:pw@host"}, "not a plain URL"),
        ({"location": "s3://corpus", "secrets": {"HF_TOKEN": "t"}}, "not a credential"),
        ({"location": "s3://corpus", "secrets": {"AWS_ACCESS_KEY_ID": "k"}}, "KEY is missing"),
    ],
)
def test_a_wrong_source_is_refused(source, words):
    with pytest.raises(Refused, match=words):
        dataset([source])


def test_two_names_may_not_share_a_variable():
    with pytest.raises(Refused, match="would share TIDELANE_DATA_C4_EN"):
        parse_spec({"type": "job", "name": "j", "data": ["c4-en", "c4.en"]})
