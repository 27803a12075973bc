import json
import re
import shutil

import numpy as np
import pytest

from keras_nodules import ct, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.training import config


@pytest.mark.parametrize("name", zoo.names())
def test_shipped_card_is_complete_and_matches_the_current_recipe(name):
    card = zoo.card(name)
    assert card.figures and 0 < card.threshold < 1
    assert card.labels == ("LIDC readers' suspicion, not pathology" if "malignancy" in card.tasks else None)
    assert not set(card.training_data["subsets"]) & {1, 6, 8, 9}
    assert all(source in card.credit for source in ("LIDC-IDRI", "LUNA16", "NODE21"))
    assert not re.search(r'LIDC-IDRI-\d|1\.3\.6\.1|"/', json.dumps(card.to_dict()))
    recipe = zoo.get_architecture(name).recipes["short"]
    if card.init:  # Fine-tuned from earlier weights, with the commands in BUILD_NOTES.md.
        recipe = config.apply_overrides(config.scale_for_fine_tuning(recipe), config.Overrides(learning_rate=2e-3))
    assert config.serialize_recipe(recipe).items() <= config.normalize_serialized_recipe(card.recipe).items()
    assert card.model_args == recipe.model_args


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.names("candidates"))
def test_shipped_reducer_separates_a_real_nodule_from_background(name, real_series):
    positions = [(56.2, 86.3, -115.9), (70, 30, -115.9), (-70, 40, -150), (0, 0, -100)]
    nodule, *background = np.ravel(zoo.load(name)(ct.patches(ct.read(real_series), positions)))
    assert nodule > 0.5 > max(background)


def test_shipped_weights_are_under_45_mb_with_float16_kernels():
    assert sum(path.stat().st_size for name in zoo.names() for path in zoo.get_model_directory(name).rglob("*")) < 45e6
    with np.load(zoo.get_model_directory("nodule_net") / zoo.WEIGHTS_FILENAME, allow_pickle=False) as arrays:
        assert all(arrays[name].dtype == ("f2" if name.endswith("kernel") else "f4") for name in arrays)


def test_load_rejects_damaged_weights_and_newer_cards(tmp_path):
    directory = shutil.copytree(zoo.get_model_directory("nodule_net"), tmp_path / "copy")
    with (directory / zoo.WEIGHTS_FILENAME).open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match="SHA-256"):
        zoo.load(directory)
    (directory / zoo.CARD_FILENAME).write_text(json.dumps(zoo.card(directory).to_dict() | {"format_version": 99}))
    with pytest.raises(InputError, match="newer keras_nodules"):
        zoo.load(directory)


def test_load_and_card_list_valid_names_in_errors():
    with pytest.raises(UsageError, match=r"mp_acnn2.*received 'acnn'"):
        zoo.load("acnn")
    with pytest.raises(UsageError, match="for detection, such as cmixnet_detector, mrpn, nodule_net;"):
        zoo.card("mp_acnn2", task="detection")


@pytest.mark.parametrize("name", zoo.names())
def test_card_to_dict_reproduces_card_json(name):
    stored = json.loads((zoo.get_model_directory(name) / zoo.CARD_FILENAME).read_text())
    card = zoo.card(name)
    content = json.dumps(card.to_dict())
    assert json.loads(content).items() >= (stored | {"format_version": card.format_version}).items()
    assert None not in card.to_dict().values()
    assert zoo.Card.from_json(content.encode(), name) == card
