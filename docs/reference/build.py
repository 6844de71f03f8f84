"""Build the API reference from the docstrings. Usage: python docs/reference/build.py OUTPUT_DIRECTORY"""

import sys
from pathlib import Path

import pdoc

import interp_unlearn as iu

MODULES = (iu, iu.figures, iu.methods, iu.metrics, iu.probes, iu.statistics)

if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    pdoc.render.configure(docformat="google", show_source=False, search=False)
    pages = {module.__name__: pdoc.doc.Module(module) for module in MODULES}
    for name, page in pages.items():
        path = output_directory / f"{name.replace('.', '/')}.html"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(pdoc.render.html_module(page, pages), "utf-8")
    (output_directory / "index.html").write_text(pdoc.render.html_index(pages), "utf-8")
