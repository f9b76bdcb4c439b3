"""Real torchmetrics classes on scikit-learn's digits give on 2, 3 and 4 ranks what they give on one process."""

import functools

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import classification, clustering, detection, regression, retrieval, text, wrappers

from tests.callbacks.scripts import Base, rank, validate
from tests.harness import run_ranks

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@functools.cache
def digits():
    """Images, labels, and the scores of a blurred nearest-mean classifier."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float), torch.tensor(labels)
    means = torch.stack([images[labels == digit].mean(0) for digit in range(10)])
    means += 0.2 * torch.randn(means.shape, generator=torch.Generator().manual_seed(1))
    return images, labels, (-torch.cdist(images, means)).softmax(1)


def inputs(kind, ids):
    images, labels, scores = (part[ids] for part in digits())
    guesses = scores.argmax(1)
    if kind == "words":
        return [[f"the digit is {WORDS[digit]} here" for digit in part] for part in (guesses, labels)]
    if kind == "references":
        guessed, true = inputs("words", ids)
        return guessed, [[sentence] for sentence in true]
    if kind == "segments":  # the ink is a thing of the digit's class, and the rest is stuff
        masks = [(images > level).reshape(-1, 8, 8).long() for level in (0.4, 0.5)]
        classes = [mask * (1 + digit[:, None, None]) for mask, digit in zip(masks, (guesses, labels), strict=True)]
        return [torch.stack([each, torch.zeros_like(each)], dim=-1) for each in classes]
    return {
        "classes": (scores, labels),
        "guesses": (guesses, labels),
        "binary": (scores[:, 3], (labels == 3).long()),
        "numbers": (scores @ torch.arange(10.0), labels + 1.0),
        "vectors": (scores, nn.functional.one_hot(labels, 10).float()),
        "queries": (scores[:, 3], labels == 3, ids % 7),
        "tokens": (scores.log()[:, None], labels[:, None]),
        "values": (scores[:, 0],),
    }[kind]


class PerImage(tm.Metric):
    """Keeps what a detector would: a ragged tensor and a tuple for each image, unreduced."""

    def __init__(self):
        super().__init__()
        self.add_state("boxes", [], dist_reduce_fx=None)
        self.add_state("masks", [], dist_reduce_fx=None)

    def update(self, guesses, labels):
        for guess, label in zip(guesses, labels, strict=True):
            self.boxes.append(torch.full((int(label) % 3, 4), float(guess)))
            self.masks.append((int(label), b"mask"))

    def compute(self):
        return sum(boxes.sum() * mask[0] for boxes, mask in zip(self.boxes, self.masks, strict=True))


def catalogue():
    multiclass = "Accuracy AUROC AveragePrecision CalibrationError CohenKappa ConfusionMatrix F1Score JaccardIndex"
    numbers = "ConcordanceCorrCoef ExplainedVariance KendallRankCorrCoef MeanAbsoluteError MeanSquaredError "
    numbers += "MeanAbsolutePercentageError PearsonCorrCoef R2Score SpearmanCorrCoef"
    grouped = [classification.MulticlassPrecision(10), classification.MulticlassRecall(10)]
    return {
        "classes": [
            *(getattr(classification, f"Multiclass{name}")(10) for name in multiclass.split()),
            classification.MulticlassMatthewsCorrCoef(10),
            tm.MetricCollection([*grouped, classification.MulticlassSpecificity(10)]),
            wrappers.ClasswiseWrapper(classification.MulticlassRecall(10, average=None)),
            classification.MulticlassAccuracy(10) * 100,
        ],
        "guesses": [clustering.AdjustedRandScore(), PerImage()],
        "binary": [classification.BinaryAUROC(thresholds=20), classification.BinaryROC()],
        "numbers": [getattr(regression, name)() for name in numbers.split()],
        "vectors": [
            regression.CosineSimilarity("mean"),
            regression.ExplainedVariance(multioutput="raw_values"),
            wrappers.MultioutputWrapper(regression.MeanSquaredError(), 10),
        ],
        "queries": [retrieval.RetrievalMAP(), retrieval.RetrievalMRR(), retrieval.RetrievalNormalizedDCG()],
        "words": [text.WordErrorRate(), text.CharErrorRate(), text.MatchErrorRate(), text.EditDistance()],
        "references": [text.BLEUScore(), text.SacreBLEUScore()],
        "tokens": [text.Perplexity()],
        "segments": [
            detection.PanopticQuality(set(range(1, 11)), {0}),
            detection.ModifiedPanopticQuality(set(range(1, 11)), {0}),
        ],
        "values": [tm.MeanMetric(), tm.SumMetric(), tm.MinMetric(), tm.MaxMetric()],
    }


def results(metrics):
    return {
        f"{kind} {n} {type(metric).__name__}": metric.compute()
        for kind, group in metrics.items()
        for n, metric in enumerate(group)
    }


class Model(Base):
    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleDict({f"{kind}_": nn.ModuleList(group) for kind, group in catalogue().items()})
        self.logged = logged()

    def validation_step(self, ids):
        for kind, group in self.metrics.items():
            arguments = inputs(kind[:-1], ids)
            for metric in group:
                metric.update(*arguments)
        self.logged(*inputs("classes", ids))
        self.log_dict(self.logged)

    def on_validation_epoch_end(self):
        self.kept = results(self.metrics)
        self.metrics["guesses_"][1].reset()  # torchmetrics cannot move tuples to another device


def logged():
    names = ("Precision", "Recall", "F1Score", "AUROC", "AveragePrecision")
    return tm.MetricCollection([getattr(classification, f"Multiclass{name}")(10) for name in names])


class Shard(IterableDataset):
    """Nothing for all ranks but the last two, which have very unequal shares."""

    def __iter__(self):
        cuts = [0] * (dist.get_world_size() - 1) + [1795, 1797]
        return iter(range(cuts[rank()], cuts[rank() + 1]))


def on_ranks():
    return [validate(Model(), DataLoader(data, 256)) for data in (range(1797), Shard())]


@functools.cache
def on_one_process():
    model, ids = Model(), torch.arange(1797)
    model.log_dict = lambda _: None
    model.validation_step(ids)
    return results(model.metrics), {name: value.item() for name, value in model.logged.compute().items()}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [*(pytest.param(n, marks=pytest.mark.sampled) for n in (2, 3)), 4])
def test_metrics_equal_one_process_when_dealt_and_when_sharded_unevenly(ranks):
    computed, expected_logged = on_one_process()
    assert len({type(metric) for metric in Model().modules() if type(metric).__module__.startswith("torchm")}) >= 40
    for dealt, sharded in run_ranks(on_ranks, ranks=ranks, timeout=200).values:
        assert dealt.warnings == []
        for run in (dealt, sharded):
            torch.testing.assert_close(run.kept, computed, rtol=1e-4, atol=1e-6)
            assert run.metrics == pytest.approx(expected_logged, rel=1e-5)
