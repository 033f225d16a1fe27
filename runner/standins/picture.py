"""An input picture with clear edges, for Canny."""

from pathlib import Path

PICTURE = "edges.png"


def draw_picture(path: Path) -> None:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 200, 256, 256), fill="darkgreen")
    draw.rectangle((48, 112, 160, 216), fill="maroon")
    draw.polygon([(32, 112), (104, 48), (176, 112)], fill="black")
    draw.rectangle((88, 152, 120, 216), fill="white")
    draw.ellipse((188, 20, 236, 68), fill="navy")
    image.save(path)
