"""Parsing the XML files that describe rasters."""

from typing import Any

from sarprep.raster.archives import read_file
from sarprep.raster.base import translate_read_errors


def parse_xml(path: str) -> Any:
    """Return the root element of a file, which may be in a zip archive. Entities are not resolved."""
    from lxml import etree

    with translate_read_errors(path):
        return etree.fromstring(read_file(path), etree.XMLParser(resolve_entities=False, huge_tree=True))
