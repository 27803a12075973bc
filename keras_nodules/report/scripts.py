"""Embeds JavaScript modules in a page. Browsers refuse to import a module from a local file, but not a data URL."""

import base64
import re

import jinja2

_IMPORT_PATTERN = re.compile(r'^(?:import|export)\s[^;"]*"(scripts/\w+\.js)";$', re.MULTILINE)


@jinja2.pass_environment
def build_import_map(environment: jinja2.Environment, entry_name: str) -> dict[str, dict[str, str]]:
    """Builds the import map of a module and its transitive imports.

    Args:
        environment: The environment whose loader finds the modules. They are not rendered as templates.
        entry_name: The module's template name, such as `scripts/scan_page.js`. Imports use such names as specifiers.

    Returns:
        The content of a `<script type="importmap">` that maps each name to a data URL.
    """
    assert environment.loader is not None
    urls, pending_names = dict[str, str](), [entry_name]
    while pending_names:
        if (name := pending_names.pop()) not in urls:
            source = environment.loader.get_source(environment, name)[0]
            encoded_source = base64.b64encode(f"{source}//# sourceURL={name}".encode()).decode()
            urls[name] = f"data:text/javascript;base64,{encoded_source}"
            pending_names += _IMPORT_PATTERN.findall(source)
    return {"imports": urls}
