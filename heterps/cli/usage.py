"""Keeps the credentials of a misplaced URL out of the errors that quote an argument."""

import re
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand, TyperGroup

# Some versions of Typer have a copy of Click, and none exports this class.
_UsageError: Any = BadParameter.__base__

_URL = re.compile(r"://(?:\S*@)?(?P<place>[^\s?]*)(?:\?\S*?(?=['\").]*(?:\s|$)))?")
# A web address may be an id.
_URL_WITH_SECRET = re.compile(r"(?!https?:)\w+://(?:[^/]*:.*@|.*session_token=)")


class Group(TyperGroup):
    """Its usage errors show a URL without the login and the query."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except _UsageError as error:
            error.message = _URL.sub(r"://\g<place>", error.message)
            raise


class Command(TyperCommand):
    """It refuses a URL with a secret in place of a word, as after `--label $UNSET`."""

    def invoke(self, ctx: Any) -> Any:
        parameters: list[Any] = self.params
        for parameter in parameters:
            given = ctx.params.get(parameter.name)
            for word in given if isinstance(given, list | tuple) else [given]:
                if isinstance(word, str) and _URL_WITH_SECRET.match(word):
                    raise BadParameter("it takes no URL with credentials", ctx, parameter)
        return super().invoke(ctx)
