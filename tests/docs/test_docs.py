import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: "\n".join(blocks)
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture
def spanner_ddl():
    return (ROOT / "emulator/schema.sql").read_text()


@pytest.mark.parametrize("name", sorted(CODE.keys() - {"testing.md"}))
def test_the_examples_of_a_page_run(name, direct, spanner_database, spanner_async_database):
    names = {"database": spanner_database, "async_database": spanner_async_database}
    exec(compile(CODE[name], name, "exec"), names)


def test_the_testing_page_is_a_passing_test_file(pytester, spanner_emulator):
    pytester.makepyfile(CODE["testing.md"])
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()
