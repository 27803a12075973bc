import dataclasses

import pytest

from keras_nodules import zoo
from keras_nodules.zoo import markdown_card


@pytest.mark.parametrize("name", zoo.names())
def test_format_markdown_has_metrics_and_credit_but_no_series_hash(name):
    card = zoo.card(name)
    text = zoo.format_markdown(card)
    assert text.startswith("---\n") and card.format_metrics() in text and "LIDC-IDRI" in text
    assert card.weights_hash in text and card.seen[0] not in text and "None" not in text


def test_format_markdown_keeps_user_text_as_text():
    card = dataclasses.replace(zoo.card("cmixnet"), labels="a | b\n# c", credit="<script> [link](x)")
    text = zoo.format_markdown(card)
    assert r"| malignancy labels | a \| b \# c |" in text and r"\<script\> \[link\](x)" in text


def test_write_markdown_card_replaces_only_its_own_unedited_file(tmp_path):
    for name in ("cmixnet", "mrpn"):
        markdown_card.write_markdown_card(zoo.card(name), tmp_path)
    assert "# mrpn" in (tmp_path / "README.md").read_text()
    (tmp_path / "README.md").write_text("edited")
    markdown_card.write_markdown_card(zoo.card("cmixnet"), tmp_path)
    assert (tmp_path / "README.md").read_text() == "edited"
