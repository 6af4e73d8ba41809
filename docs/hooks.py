"""MkDocs hooks that bring in the README, the changelog and the files that the pages link to.

The links are written for the repository, where those lie outside `docs/`.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
OUTSIDE = re.compile(r"(?<=\]\()(?:\.\./)?((?:examples|conf|trl_trading)/[^)]*)")


def on_files(files, config):
    for name, source in PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    pages = files.documentation_pages()
    for path in {path for page in pages for path in OUTSIDE.findall(page.content_string)}:
        files.append(File.generated(config, f"{path}.txt", abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(r"\1.txt", markdown).replace("](docs/", "](").replace("](../", "](")
