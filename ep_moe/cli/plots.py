"""Where `--plot` goes. matplotlib is optional."""

import importlib.util
import io
from pathlib import Path
from typing import TYPE_CHECKING

from ep_moe import files
from ep_moe.cli import destinations

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_plot(path: Path | None) -> None:
    if path is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("--plot needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} names no format that matplotlib draws; end it in .png, .svg or .pdf")
    destinations.require_file("--plot", path)


def save(figure: "Figure", path: Path) -> None:
    if not path.suffix and files.is_replaced(path):
        path = path.with_suffix(".png")
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:] or "png", dpi=150)
    files.write_bytes(path, image.getvalue())
