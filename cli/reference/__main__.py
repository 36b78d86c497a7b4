"""`make reference`: writes the pages of docs/reference from the code."""

import sys
from pathlib import Path

from memplane.cli.reference.markdown import MissingDescription
from memplane.cli.reference.pages import PAGES, regenerated

if __name__ == "__main__":
    for name in sys.argv[2:] or PAGES:
        path = Path(sys.argv[1], name)
        try:
            path.write_text(regenerated(path), encoding="utf-8")
        except MissingDescription as error:
            sys.exit(str(error))
