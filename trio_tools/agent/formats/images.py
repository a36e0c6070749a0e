"""Which images a provider takes. One that it refuses would fail every later request too."""

from __future__ import annotations

import base64
import math
import re
import struct

from ...results import Image, Result

_MAX_BYTES = 5 * 2**20 * 3 // 4  # 5 MiB as base64
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
}
_ENDS = {"image/png": b"IEND", "image/jpeg": b"\xff\xd9"}
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def result_content(result: Result, max_side: float = math.inf) -> tuple[str, list[Image]]:
    """The result's text and the images that can be shown. The text names the others."""
    text, shown = result.text, []
    for image in result.images:
        # Tools mislabel images, and providers check the label against the bytes.
        data = image.data
        media_type = next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.S)), None)
        if media_type is None or len(data) > _MAX_BYTES:
            reason = "only PNG, JPEG, GIF and WebP data of up to 3.75 MiB can be shown"
        elif _ENDS.get(media_type, b"") not in data:
            reason = "its data stops before the end of the image"
        elif _longest_side(data, media_type) > max_side:
            reason = f"it is more than {max_side:,} pixels wide or high"
        else:
            shown.append(Image(data, media_type))
            continue
        text += f"\n[An image ({image.media_type}, {len(data):,} bytes) was left out: {reason}.]"
    return text, shown


def _longest_side(data: bytes, media_type: str) -> int:
    """In pixels, for the two formats that screenshots and photographs come in; else 0."""
    try:
        if media_type == "image/png":
            return int(max(struct.unpack_from(">II", data, 16)))
        offset = 2
        while media_type == "image/jpeg":
            marker, length, height, width = struct.unpack_from(">xBHxHH", data, offset)
            if marker in _JPEG_FRAME_MARKERS:
                return int(max(height, width))
            offset += 2 + length
    except struct.error:
        pass
    return 0


def as_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode("ascii")


def as_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{as_base64(image)}"
