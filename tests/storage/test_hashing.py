"""Digests are stored, so these tests pin their encodings."""

import hashlib

from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import storage

ABC_SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # The test vector of FIPS 180-2.


def test_hash_functions_match_sha256_test_vector(tmp_path):
    for path in (tmp_path / "file", storage.resolve_path(f"memory://{tmp_path.name}/file")):
        storage.write_bytes(path, b"abc")
        assert storage.hash_file(path) == storage.hash_bytes(b"abc") == storage.hash_text("abc") == ABC_SHA256


def test_hash_json_encodes_ascii_with_spaces_in_insertion_order():
    expected = hashlib.sha256(rb'{"b": [1, 2.5], "a": "\u00e9"}').hexdigest()
    assert storage.hash_json({"b": (1, 2.5), "a": "é"}) == expected


@given(st.dictionaries(st.text(), st.integers(), min_size=2))
def test_hash_json_ignores_key_order_only_with_sort_keys(mapping):
    reversed_mapping = dict(reversed(mapping.items()))
    assert storage.hash_json(mapping) != storage.hash_json(reversed_mapping)
    assert storage.hash_json(mapping, sort_keys=True) == storage.hash_json(reversed_mapping, sort_keys=True)
