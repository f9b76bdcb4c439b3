"""What is known of an expression in the user's code, and of the places where values leave that code."""

from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum, auto
from typing import Any

from msgspec import Struct, structs

from lightning_ddp_guard.records import Location

UNKNOWN: Any = object()

Place = tuple[int, str]  # where something is kept between hooks: the id of an object, and one of its attributes


class Source(IntEnum):
    """Whose samples a value comes from. Of two, the higher wins, so that a doubt gives no finding."""

    NONE = auto()
    SHARE = auto()  # this rank's
    ALL_RANKS = auto()


class Form(Enum):
    """How much of the samples a value holds."""

    PART = auto()  # one batch or sample
    SAMPLES = auto()  # all that were kept
    SCORE = auto()  # a figure that sums them up


class Disorder(Struct, frozen=True):
    """A gather whose result is not in the dataset's order."""

    name: str
    location: Location
    by_batch: bool = False  # it interleaves whole batches; otherwise it goes rank by rank


class Value(Struct, frozen=True):
    """One expression. The default is one that has nothing to do with the samples."""

    source: Source = Source.NONE
    form: Form = Form.PART
    not_a_mean: str = ""  # the function that makes a score something other than a mean over the samples
    disorder: Disorder | None = None
    is_column: bool = False  # it has a row for each sample, in the dataset's order
    is_batches: bool = False  # in a step, a whole batch; afterwards, a list of such
    is_grouped: bool = False  # a container of several lists of samples, such as one for each loader
    is_compound: bool = False  # it holds several fields of each sample, one of which may be an id
    of_rank: bool = False  # it depends on which rank this is
    names_rank: bool = False  # text that says whose figure this is
    known: Any = UNKNOWN  # the object itself
    place: Place | None = None  # of what it is, or is a part of
    fields: "Mapping[Any, Value] | None" = None  # of a dict or tuple that was written out

    def but(self, **changes: Any) -> "Value":
        return structs.replace(self, **changes)

    def is_share(self, form: Form) -> bool:
        return self.source is Source.SHARE and self.form is form


def mixed(values: Iterable[Value]) -> Value:
    """The result of a calculation. Samples that are scaled by a score are still samples."""
    return _joined(list(values), (Form.SAMPLES, Form.PART, Form.SCORE))


def bundled(values: Iterable[Value]) -> Value:
    """A container or a text that holds the values, or a variable that may hold any of them."""
    return _joined(list(values), (Form.SCORE, Form.SAMPLES, Form.PART))


def _joined(values: list[Value], precedence: tuple[Form, ...]) -> Value:
    source = max((value.source for value in values), default=Source.NONE)
    leading = [value for value in values if value.source is source]
    form = min((value.form for value in leading), key=precedence.index, default=Form.PART)
    return Value(
        source,
        form,
        next((value.not_a_mean for value in leading if value.not_a_mean and form is Form.SCORE), ""),
        # A script that has asked for the dataset's order does not go on to restore it, so that disorder lasts.
        next((value.disorder for value in values if value.disorder and value.disorder.by_batch), None),
        is_compound=any(value.is_compound for value in values),
        of_rank=any(value.of_rank for value in values),
        names_rank=any(value.names_rank for value in values),
    )


class Span(Struct, frozen=True):
    """The lines of a call."""

    file: str
    first: int
    last: int

    @property
    def start(self) -> Location:
        return Location(self.file, self.first)

    def holds(self, location: Location | None) -> bool:
        return location is not None and location.file == self.file and self.first <= location.line <= self.last


class Logged(Struct, frozen=True):
    """A value that is given to ``self.log``."""

    span: Span
    hook: str
    name: str | None  # None if it cannot be told
    source: Source
    not_a_mean: str
    on_some_ranks: bool  # the call stands under a test of the rank


class Misuse(Struct, frozen=True):
    """Gathered samples are used as if they were in the dataset's order."""

    disorder: Disorder
    location: Location
    is_paired: bool  # with a column of the dataset; otherwise they are saved or shown with nothing to identify them
