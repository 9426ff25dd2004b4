"""One HTML file that needs no other. All text is escaped here, and nowhere else."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2730; background: #fff;
       max-width: 920px; margin: 2.5rem auto; padding: 0 1.2rem; overflow-wrap: break-word }
h1 { font-size: 1.8rem; margin: 0 0 1rem }
h2 { font-size: 1.35rem; margin: 3rem 0 0; padding-bottom: .3rem; border-bottom: 2px solid #0072b2 }
h3 { font-size: 1.05rem; margin: 2rem 0 0 }
p { color: #55606d; margin: .3rem 0 .7rem }
img { width: 100% }
div { overflow-x: auto; margin: .5rem 0 1rem }
table { border-collapse: collapse; width: 100%; font-size: 14px;
        font-variant-numeric: tabular-nums }
th, td { padding: .35rem .7rem; text-align: left; border-bottom: 1px solid #e8ebef }
th { background: #f4f6f8; font-weight: 600; vertical-align: bottom }
</style>
"""


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [HEAD, _tag("title", title), _tag("h1", title)]
        self._pictures: dict[str, bytes] = {}

    def text(self, text: str, tag: str = "p") -> None:
        self._parts.append(_tag(tag, text))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [
            "".join(_tag("th", cell) for cell in header),
            *("".join(_tag("td", cell) for cell in row) for row in rows),
        ]
        body = "\n".join(f"<tr>{line}</tr>" for line in lines)
        self._parts.append(f"<div><table>{body}</table></div>")

    def picture(self, kind: str, title: str, caption: str, png: bytes) -> None:
        """The file is named by its number and `kind`, which is never a user's text."""
        self._pictures[f"{len(self._pictures) + 1}-{kind}.png"] = png
        self.text(title, "h3")
        self.text(caption)
        data = base64.b64encode(png).decode()
        self._parts.append(f'<img alt="{escape(title)}" src="data:image/png;base64,{data}">')

    def write(self, folder: Path) -> Path:
        """Write the pictures and the page, and return the page's path."""
        path = folder / "report.html"
        earlier = path.read_bytes() if path.exists() else b""
        for file in folder.glob("[0-9]*-*.png"):  # an earlier report's, if its page embeds them
            if b'base64,%s"' % base64.b64encode(file.read_bytes()) in earlier:
                file.unlink()
        for name, png in self._pictures.items():
            (folder / name).write_bytes(png)
        path.write_text("\n".join(self._parts), encoding="utf-8")
        return path


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"
