"""`kernelproof.json`: what `init` was told about an archive."""

from typing import Annotated

from pydantic import Field

from kernelproof.records.base import Document


class Settings(Document):
    team: Annotated[str, Field(pattern=r"\S")]  # credited with a publication that names no other
