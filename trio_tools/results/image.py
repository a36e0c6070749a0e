"""Images that a tool returns."""


class Image:
    """An encoded image. Return it from a tool, alone or as an item of a list, tuple or dict."""

    # Not a dataclass: a serializer would then write the bytes into the model's text.
    __slots__ = ("_data", "_media_type")

    def __init__(self, data: bytes, media_type: str) -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"Image data must be bytes, not {type(data).__name__}")
        if not (isinstance(media_type, str) and media_type.startswith("image/")):
            raise ValueError(f"Image media_type must be like 'image/png', not {media_type!r}")
        self._data = data
        self._media_type = media_type

    @property
    def data(self) -> bytes:
        return self._data

    @property
    def media_type(self) -> str:
        return self._media_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and (self.data, self.media_type) == (other.data, other.media_type)

    def __hash__(self) -> int:
        return hash((self.data, self.media_type))

    def __repr__(self) -> str:
        return f"<{self.media_type} image, {len(self.data):,} bytes>"


def images_in(value: object) -> tuple[Image, ...]:
    """The images that `value` is, or holds as direct items."""
    if isinstance(value, Image):
        return (value,)
    if not isinstance(value, (list, tuple, dict)):
        return ()
    items = value.values() if isinstance(value, dict) else value
    return tuple([item for item in items if isinstance(item, Image)])
