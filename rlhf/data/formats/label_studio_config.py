"""Read Label Studio's labelling XML. An export does not record which field was shown where, but the XML does."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

from rlhf.data.io.textfile import reading
from rlhf.errors import UserError

SHOWS_TEXT = ("text", "hypertext", "paragraphs", "markdown", "chat", "header")


@dataclass(frozen=True)
class LabelingConfig:
    shown: list[str]  # the data keys of the texts, in order
    pairs: dict[str, list[str]]  # each Pairwise control's data keys: left, then right
    controls: list[str]
    with_buckets: list[str]  # the Ranker controls that sort items into buckets


def read_labeling_config(path: str) -> LabelingConfig:
    try:
        with reading(path):
            root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML ({error}). Copy it from the project's Labeling Interface.") from error
    keys, shown = {}, []
    for element in root.iter():
        if element.tag.lower() in SHOWS_TEXT and (
            key := re.search(r"\$(\w+(?:\.\w+|\[\d+\])*)", element.get("value", ""))
        ):
            shown.append(key[1].replace("[", ".").replace("]", ""))
            keys[element.get("name")] = shown[-1]
    controls = {element.get("name", ""): element for element in root.iter() if "toName" in element.attrib}
    pairs = {}
    for name, control in controls.items():
        if control.tag.lower() == "pairwise":
            targets = [target.strip() for target in control.attrib["toName"].split(",")]
            if len(targets) != 2 or not all(target in keys for target in targets):
                raise UserError(f"{path}: the toName of Pairwise {name!r} must name two tags that show a $field.")
            pairs[name] = [keys[target] for target in targets]
    with_buckets = [name for name, control in controls.items() if control.find("Bucket") is not None]
    return LabelingConfig(list(dict.fromkeys(shown)), pairs, list(controls), with_buckets)
