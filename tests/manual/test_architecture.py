import ast
import re
import shutil
import subprocess
import sys

from tests import tiny
from tests.manual.pages import DOCS, ROOT, blocks


def test_imports_point_down_the_pages_list():
    table = (DOCS / "architecture.md").read_text().partition("## Layers")[2].split("\n\n")[2]
    order = [name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)", line.split("|")[1])]
    for path in (ROOT / "rlhf").rglob("*.py"):
        part = path.relative_to(ROOT / "rlhf").parts[0].removesuffix(".py")
        imports = (node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        for name in (name for name in imports if name.startswith("rlhf.") and not part.startswith("__")):
            assert order.index(name.split(".")[1]) >= order.index(part), f"{path} imports {name}"


def test_the_pages_new_source_estimator_and_format_train(model, tmp_path):
    shutil.copytree(ROOT / "rlhf", tmp_path / "rlhf")
    for language, text in blocks(DOCS / "architecture.md"):
        title, *lines = text.splitlines(True)
        path = tmp_path / title.split()[1]
        if language == "diff":
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert path.read_text().count(old) == 1
            text = path.read_text().replace(old, new)
        path.write_text(text)
    edits = [{"ticket": row["question"], "draft": "bad", "edited": row["answer"]} for row in tiny.questions(20)]
    tiny.write_rows(tmp_path / "edits.jsonl", edits)
    (tmp_path / "recipe.yaml").write_text(f"""
model: {model()}
output: run
reward: {{data: edits.jsonl}}
ppo: {{rewards: [{{keyword: a}}], critic: none, estimator: centred, iterations: 1, max_new_tokens: 12}}
""")
    subprocess.run([sys.executable, "-m", "rlhf", "run", "recipe.yaml"], cwd=tmp_path, check=True)
    (row,) = tiny.rows_of(tmp_path / "run" / "ppo" / "metrics.jsonl")
    assert row["reward/keyword"] > 0 and row["grad_norm"] > 0


def test_every_file_that_the_page_names_exists():
    for name in re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text()):
        assert (ROOT / "rlhf" / name).is_file(), name


def test_a_runs_folder_is_read_and_written_without_torch():
    modules = (path.relative_to(ROOT).with_suffix("").parts for path in (ROOT / "rlhf" / "runs").rglob("[a-z]*.py"))
    script = f"import sys, {', '.join(map('.'.join, modules))}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
