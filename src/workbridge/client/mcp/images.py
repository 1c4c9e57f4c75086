"""Reads an image in one of the formats that models accept."""

import re

from mcp.server.mcpserver import Image

from workbridge import AsyncWorkspace, NotStarted

# Providers limit an image to 5 MB as base64.
MAX_IMAGE_BYTES = 3_750_000
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
# A provider rejects an image whose declared type differs from its content, so the content decides.
_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)


async def read_image(workspace: AsyncWorkspace, path: str) -> Image | None:
    """Return the image at `path`, or None if the file is not a PNG, JPEG, GIF or WebP."""
    try:
        data = await workspace.read_bytes(path, max_bytes=MAX_IMAGE_BYTES)
    except NotStarted as error:
        if error.code != "READ_LIMIT_EXCEEDED":
            raise
        message = f"The image is over {MAX_IMAGE_BYTES} bytes. `run` a command that shrinks a copy."
        raise NotStarted(message, error.code) from error
    signature = _SIGNATURES.match(data)
    return Image(data=data, format=signature.lastgroup) if signature else None
