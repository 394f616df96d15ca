"""Parsing the XML files of VOC and CVAT."""

from pathlib import Path
from xml.etree import ElementTree

from util.errors import UserError, first_line
from util.files import read_bytes


def read_xml(path: Path) -> ElementTree.Element:
    """Returns a file's root element, with every tag in lower case and without its namespace."""
    data = read_bytes(path)
    try:
        root = ElementTree.fromstring(data)
    except (ValueError, LookupError) as error:  # the parser lacks the declared encoding
        raise UserError(
            f"{path} declares an encoding that cannot be read ({first_line(error)}); save it as "
            'UTF-8, and write encoding="UTF-8" in its first line'
        ) from error
    except ElementTree.ParseError as error:
        if "\ufffd" in data.decode(errors="replace"):
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        raise UserError(
            f"{path} is not valid XML ({first_line(error)}); mend or restore it"
        ) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
