"""`rlhf init`: write a commented recipe and sample data for the user to edit."""

import shlex
import shutil
from pathlib import Path

from rlhf.cli.parser import command_parser
from rlhf.console import say
from rlhf.errors import UserError
from rlhf.recipe.loading import BUNDLED


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("folder", type=str, help="Where to write; no file in it is replaced.")
    folder = Path(parser.parse_args(arguments).folder).expanduser()
    recipe = folder / "recipe.yaml"
    data = {folder / "data" / path.name: path for path in (BUNDLED.parent / "data" / "helpdesk").iterdir()}
    for path in (recipe, *data):
        if path.exists():
            raise UserError(f"{path} already exists; choose another folder.")
    text = (BUNDLED / "quickstart.yaml").read_text(encoding="utf-8").replace("../data/helpdesk/", "data/")
    try:
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for copy, original in data.items():
            shutil.copyfile(original, copy)
        recipe.write_text(text.replace("# output: runs/quickstart", "output: runs/first"), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}.") from error
    say(f"Wrote {recipe} and sample data in {folder / 'data'}.")
    say(f"Next: put in your own data, or run it as it is: {shlex.join(['rlhf', 'run', str(recipe)])}")
