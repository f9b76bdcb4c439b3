"""What the functions of libraries do to a value, judged by their names. All of it is pure."""

import re
from collections.abc import Mapping, Sequence
from types import NoneType

from lightning_ddp_guard.evaluation.scoring.values import Form, Source, Value, mixed

RATIO = "a division"  # in place of a function's name in `not_a_mean`

SIZES = frozenset({"len", "shape", "size", "numel", "ndim", "dim", "dtype", "device", "isinstance", "type", "range"})
_LISTING = frozenset({"items", "values", "enumerate"})
_KEEPING_ORDER = {
    *("cat", "concat", "concatenate", "stack", "vstack", "hstack"),
    *("flatten", "ravel", "view", "reshape", "squeeze", "unsqueeze", "cpu", "numpy", "detach", "to", "tolist", "list"),
    *("float", "long", "int", "bool", "double", "astype", "tensor", "as_tensor", "array", "asarray", "from_numpy"),
    *("argmax", "sigmoid", "softmax", "round", "clone", "contiguous", "DataFrame", "chain", "from_iterable"),
}
_MEANS = frozenset({"mean", "nanmean", "average", "fmean", "sum", "nansum", "fsum"})
_STATISTICS = frozenset({"median", "nanmedian", "std", "stdev", "var", "max", "min", "amax", "amin"})
_QUANTILES = frozenset({"quantile", "percentile"})
_REDUCTIONS = _MEANS | _STATISTICS | _QUANTILES
_CURVED = frozenset({"sqrt", "exp", "log", "log2", "log10", "pow"})  # of a mean, as in RMSE, perplexity and PSNR

# These are matched against a name in lower case and without underscores.
_AREA = re.compile(r"auroc|^auc|auc$|aucscore|auprc")
_NEVER_A_MEAN = re.compile(
    r"averageprecision|matthews|kappa|pearson|spearman|kendall|corrcoef|r2score|balancedaccuracy|rootmean|corpusbleu"
)
_A_MEAN_IF_MICRO = re.compile(r"f1|fbeta|precision|recall|jaccard|specificity")
_SCORE = re.compile(r"accuracy|score$|loss$|error$|crossentropy")


def is_area(function: str) -> bool:
    """Whether the name is that of an area under a curve, whoever wrote the function."""
    return bool(_AREA.search(_plain(function)))


def is_score(function: str) -> bool:
    return any(pattern.search(_plain(function)) for pattern in (_AREA, _NEVER_A_MEAN, _A_MEAN_IF_MICRO, _SCORE))


def result_of(function: str, operands: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    """The result of a call after the batches have ended. A method's object is the first of the ``operands``."""
    result = mixed([*operands, *keywords.values()])
    if function in SIZES:
        return Value()
    is_flattening = function == "sum" and len(operands) == 2 and operands[1].fields == {}  # sum(lists, [])
    if operands and (function in _KEEPING_ORDER or is_flattening):
        first = operands[0]
        return result.but(disorder=first.disorder, is_column=first.is_column)
    if operands and function in _LISTING:
        return result.but(is_grouped=operands[0].is_grouped)
    if is_score(function) or function in _REDUCTIONS or "sort" in function:
        result = result.but(disorder=None)
    if result.is_share(Form.SCORE) and function in _CURVED:
        return result.but(not_a_mean=result.not_a_mean or function)
    if not result.is_share(Form.SAMPLES):
        return result
    if is_score(function):
        return result.but(form=Form.SCORE, not_a_mean="" if _may_be_a_mean(function, keywords) else function)
    if function in _REDUCTIONS and _spans_samples(function, operands, keywords):
        return result.but(form=Form.SCORE, not_a_mean="" if function in _MEANS else function)
    return result


def _spans_samples(function: str, operands: Sequence[Value], keywords: Mapping[str, Value]) -> bool:
    """Whether a reduction leaves no row for each sample."""
    others = [*operands[1 + (function in _QUANTILES) :], *(keywords[key] for key in ("dim", "axis") if key in keywords)]
    if not others:
        return True
    is_first_axis = others[0].source is Source.NONE and type(others[0].known) is int and others[0].known == 0
    return is_first_axis and function in _MEANS


def _may_be_a_mean(function: str, keywords: Mapping[str, Value]) -> bool:
    """The micro-averaged F1 of a multiclass task is its accuracy, and torchmetrics takes that by default."""
    name = _plain(function)
    if re.search(r"retrieval|atk|topk|loss$", name):
        return True
    if _AREA.search(name) or _NEVER_A_MEAN.search(name):
        return False
    words = {key: str(value.known) if type(value.known) in (str, NoneType) else "" for key, value in keywords.items()}
    if "average" in words and words["average"].lower() not in ("macro", "weighted", "binary", "none"):
        return True
    by_default = "average" not in words and words.get("task", "binary") not in ("binary", "multilabel")
    return by_default or words.get("multidim_average") == "samplewise" or not _A_MEAN_IF_MICRO.search(name)


def _plain(function: str) -> str:
    return function.lower().replace("_", "")
