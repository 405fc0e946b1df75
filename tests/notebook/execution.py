"""Run a notebook in a real kernel, with no browser."""

import sys

import nbformat
from nbclient import NotebookClient

from tests.servers import jupyter_environment

WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(notebook, folder, python=sys.executable, env=None, **options):
    """Run a NotebookNode, or code cells given as strings, in `folder`. Returns the notebook."""
    if not isinstance(notebook, nbformat.NotebookNode):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in notebook])
    client = NotebookClient(notebook, timeout=300, startup_timeout=120, **options)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv = [str(python), "-m", "ipykernel_launcher", "-f={connection_file}"]
    env = {
        **jupyter_environment(folder / ".jupyter", python),
        "TRAINWATCH_QUICK": "1",
        **(env or {}),
    }
    return client.execute(cwd=folder, env=env, cleanup_kc=True)


def bundles(notebook_or_cell):
    """The MIME bundle of each displayed output."""
    cells = notebook_or_cell.get("cells", [notebook_or_cell])
    return [out.data for cell in cells for out in cell.get("outputs", []) if "data" in out]


def complaints(notebook):
    """What the library wrote to stderr. TensorFlow's own start-up notes don't count."""
    outputs = [out for cell in notebook.cells for out in cell.get("outputs", [])]
    texts = [out.text for out in outputs if out.get("name") == "stderr"]
    return [text for text in texts if "Warning:" in text or "Traceback" in text]
