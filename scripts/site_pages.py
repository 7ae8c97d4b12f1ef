"""A MkDocs hook that lays the site out like the repository, so that one link works in both."""

from __future__ import annotations

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "kernels/README.md", "packages/*/README.md", "docs/*.*"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    pages = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for pattern in PAGES
        for path in ROOT.glob(pattern)
    ]
    # A released module that the navigation lacks then fails the build.
    modules = {stub.stem for stub in ROOT.glob("scripts/released/*.pyi")}
    modules.update(re.findall(r"api/([\w.]+)\.md", str(config.nav)))
    reference = [File.generated(config, f"api/{m}.md", content=f"::: {m}") for m in modules]
    return Files([*theme, *pages, *reference])
