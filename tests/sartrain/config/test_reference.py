import re

from sartrain.config.reference import format_settings_tables
from sartrain.config.settings import Settings
from tests.support import ROOT


def test_manual_has_the_generated_settings_tables():
    tables = format_settings_tables()
    names = re.findall(r"^\| `(\w+)` \|", tables, re.M)
    assert sorted([*names, "model_plugin", "attention_plugin"]) == sorted(Settings.model_fields)
    assert tables in (ROOT / "docs/training.md").read_text(), "paste in `python -m sartrain.config.reference`"
