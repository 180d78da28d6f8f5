"""Lay out the site's sources in `build/`, so that `docs/` stays plain Markdown.

python -m manual.pages
"""

import re
import shutil
from pathlib import Path

import yaml

from manual.reference import RECIPES, SUBPACKAGES, api_page, keys_page

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
_SOURCE_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")
_LANGUAGES = {".py": "python", ".yaml": "yaml"}


def written_pages() -> dict[str, str]:
    """Return the manual's own pages, and one for each script or config that they link to."""
    texts = {page.name: page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md")}
    texts["index.md"] = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    pages = {}
    for page, text in texts.items():
        for name in _SOURCE_LINK.findall(text):
            language, source = _LANGUAGES[Path(name).suffix], (ROOT / name).read_text("utf-8")
            pages[f"source/{name}.md"] = f"# {name}\n\n````{language}\n{source}````"
        # On a code host a table may follow a comment directly, but here it needs a blank line.
        pages[page] = _SOURCE_LINK.sub(r"](source/\1.md)", re.sub(r"<!-- [^\n]* -->\n", "", text))
    return pages


def main() -> None:
    api = {f"api/{name}.md": api_page(name) for name in SUBPACKAGES}
    keys = {f"keys/{name}.md": keys_page(name) for name in RECIPES}
    config = yaml.safe_load((ROOT / "manual" / "site.yaml").read_text("utf-8"))
    config["nav"][-1]["Reference"] += [{"API": list(api)}, {"Config keys": list(keys)}]
    shutil.rmtree(folder := BUILD / config["docs_dir"], ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder)
    for name, text in (written_pages() | api | keys).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    (BUILD / "site.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")


if __name__ == "__main__":
    main()
