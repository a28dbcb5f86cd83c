"""The default of the `maritime` setting. It is inferred once, when a run is created or upgraded."""

import re
from collections.abc import Sequence

# The last word of a class name decides: a cargo ship is a ship, and a cargo plane or a shipyard is not.
SHIP_NAME = re.compile(
    r"(?i)(.* )?((war|container|cargo)?ship|vessel|\w*boat|tanker|cargo|carrier|ferry|barge"
    r"|yacht|trawler|fishing|tug|dredger|passenger)s?|.*[船舰艇]只?"
)
NEGATED_NAME = re.compile(r"(?i)(non?|not)\b.*")
PLACEHOLDER_NAME = re.compile(r"(?i)(class|object|target|item|other|unknown)? ?\d*")


def infer_maritime(classes: Sequence[str], default: bool = False) -> bool:
    """Return whether `classes` name ships. Names such as `0` or `non-vessel` give no evidence; alone, `default`."""
    names = [re.sub(r"[_-]", " ", name).strip() for name in classes]
    names = [name for name in names if not PLACEHOLDER_NAME.fullmatch(name) and not NEGATED_NAME.fullmatch(name)]
    return all(SHIP_NAME.fullmatch(name) for name in names) if names else default
