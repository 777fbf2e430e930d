import shutil

import pytest

from rlhf import write_report


@pytest.fixture
def copy(run, tmp_path):
    """The finished run, to edit. It keeps its name, which its models' short names begin with."""
    return shutil.copytree(run, tmp_path / run.name)


@pytest.fixture
def view(browser):
    """`view(run, votes, width, **media)` is a browser's page with that run's report in it."""
    pages = []

    def open_report(run, votes=(), width=1200, **media):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}))
        page.emulate_media(**media)
        page.goto(write_report(run, votes=votes).as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
