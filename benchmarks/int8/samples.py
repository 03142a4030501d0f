"""Rendered lines and pages of text, as noisy as a poor scan. They need the DejaVu fonts."""

import io
import random
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

FONTS = "DejaVuSans.ttf", "DejaVuSerif.ttf", "DejaVuSansMono.ttf", "DejaVuSans-Bold.ttf"
WORDS = """invoice total amount due order number shipped paper green table window March account
balance quarterly revenue Street London signature received between delivery customer policy
library without journey exactly problem Figure section weight price Friday""".split()


def _text(draws: random.Random, count: int) -> str:
    """Words, amounts, and codes that no model of language could guess."""
    kinds = (
        lambda: draws.choice(WORDS),
        lambda: f"{draws.uniform(0, 9999):.2f}",
        lambda: "".join(draws.choices(string.ascii_uppercase + string.digits, k=5)),
    )
    return " ".join(kind() for kind in draws.choices(kinds, (6, 1, 1), k=count))


def _paper(draws: random.Random, size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, tuple(draws.randint(190, 255) for _ in "RGB"))


def _scanned(image: Image.Image, draws: random.Random) -> Image.Image:
    """The image askew, blurred, with sensor noise, and saved as a JPEG."""
    image = image.rotate(draws.uniform(-1, 1), Image.BILINEAR, fillcolor=image.getpixel((0, 0)))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(draws.uniform(0.3, 1))))
    noise = np.random.default_rng(draws.getrandbits(32)).normal(
        0, draws.uniform(5, 20), pixels.shape
    )
    noisy = Image.fromarray((pixels + noise).clip(0, 255).astype("uint8"))
    noisy.save(file := io.BytesIO(), "JPEG", quality=draws.randint(50, 90))
    return Image.open(file)


def line(seed: int) -> tuple[str, Image.Image]:
    """A line of text and its image, 48 pixels high."""
    draws = random.Random(seed)
    text = _text(draws, draws.randint(2, 4))
    font = ImageFont.truetype(draws.choice(FONTS), size := draws.randint(16, 32))
    image = _paper(draws, (round(font.getlength(text)) + 12, size * 3 // 2))
    ImageDraw.Draw(image).text((6, size // 6), text, (draws.randint(0, 90),) * 3, font)
    return text, _scanned(image, draws).resize((image.width * 48 // image.height, 48))


def page(seed: int) -> Image.Image:
    draws = random.Random(seed)
    image, top = _paper(draws, (640, 800)), 20
    while top < image.height - 50:
        font = ImageFont.truetype(draws.choice(FONTS), size := draws.randint(12, 28))
        text, ink = _text(draws, draws.randint(2, 100 // size)), (draws.randint(0, 90),) * 3
        ImageDraw.Draw(image).text((draws.randint(16, 80), top), text, ink, font)
        top += draws.randint(size * 3 // 2, size * 3)
    return _scanned(image, draws)
