"""MkDocs hooks: they add the generated pages, so that `docs/` stays plain Markdown."""

import re
import sys
import warnings
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
warnings.filterwarnings("ignore", "Creating .*WeightUpdater")  # TorchRL warns of its own classes.

from manual.reference import RECIPES, SUBPACKAGES, api_page, keys_page  # noqa: E402

_SOURCE_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")
_LANGUAGES = {".py": "python", ".yaml": "yaml"}


def on_config(config: MkDocsConfig) -> None:
    config["nav"][-1]["Reference"] += [
        {"API": [f"api/{name}.md" for name in SUBPACKAGES]},
        {"Config keys": [f"keys/{name}.md" for name in RECIPES]},
    ]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    pages |= {f"api/{name}.md": api_page(name) for name in SUBPACKAGES}
    pages |= {f"keys/{name}.md": keys_page(name) for name in RECIPES}
    # A script or config that a page links to gets a page of its own.
    for page in files.documentation_pages():
        for name in _SOURCE_LINK.findall(page.content_string):
            language, text = _LANGUAGES[Path(name).suffix], (ROOT / name).read_text("utf-8")
            pages[f"source/{name}.md"] = f"# {name}\n\n````{language}\n{text}````"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    # On a code host a table may follow a comment directly, but here it needs a blank line.
    return _SOURCE_LINK.sub(r"](source/\1.md)", re.sub(r"<!-- [^\n]* -->\n", "", markdown))
