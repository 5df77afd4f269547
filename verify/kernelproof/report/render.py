"""Fills the templates. Whatever comes from a record or a submission is escaped, and so stays text."""

import functools
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # here, so that an audit does not pay for the import

    return jinja2.Environment(
        loader=jinja2.PackageLoader("kernelproof.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, **values: Any) -> bytes:
    return NOT_IN_XML.sub("\ufffd", _environment().get_template(template).render(values)).encode()
