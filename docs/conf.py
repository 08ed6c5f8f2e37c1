"""How Sphinx builds these pages as a site. `python3 dev.py docs` runs it."""

import gradbridge

project, release = "gradbridge", gradbridge.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]
html_theme, html_title = "furo", f"gradbridge {release}"

myst_heading_anchors = 4  # as GitHub makes them, so that one link serves both
myst_fence_as_directive = ["mermaid"]
default_role = "code"  # docstrings put code in single backticks
autodoc_typehints = "none"  # an array of any library has no type that would tell a reader much
add_module_names = False
napoleon_use_ivar = True  # a list of attributes, in place of an entry for each
autodoc_member_order = "bysource"
