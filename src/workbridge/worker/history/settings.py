"""The settings of history."""

from typing import Annotated

from msgspec import Struct

from workbridge.settings import PositiveInt, define_setting


class HistorySettings(Struct, frozen=True, kw_only=True):
    history: Annotated[
        bool, define_setting("Record what each operation changes, for `diff` and `undo`")
    ] = True
    history_days: Annotated[
        PositiveInt, define_setting("How long a change can be undone", metavar="DAYS")
    ] = 7
    history_max_mb: Annotated[
        PositiveInt,
        define_setting("The space for earlier versions; the oldest go first", metavar="MB"),
    ] = 2048
    history_max_file_mb: Annotated[
        PositiveInt, define_setting("The largest file that history keeps a copy of", metavar="MB")
    ] = 100
