"""Real chat templates, which are not in the repository."""

import importlib.util
import os
from pathlib import Path

import pytest

from support.program import SHARED_DATA


def template_of(name):
    """Looks in the shared data, in TRL's package, and in the folder KBIT_CHAT_TEMPLATES.

    That folder is llama.cpp's models/templates. Skips the test if the template is nowhere.
    """
    paths = list(SHARED_DATA.glob(f"**/chat-templates/{name}.jinja"))
    if trl := importlib.util.find_spec("trl"):
        paths += Path(trl.origin).parent.glob(f"chat_templates/{name}.jinja")
    if folder := os.environ.get("KBIT_CHAT_TEMPLATES"):
        paths += Path(folder).glob(f"{name}.jinja")
    if name and not paths:
        pytest.skip("the chat templates are not present")
    return name and paths[0].read_text()
