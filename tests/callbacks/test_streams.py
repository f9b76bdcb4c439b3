"""Real webdataset and litdata streams give the exact value or the right finding."""

import pytest
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

from tests.callbacks.scripts import Base, validate
from tests.harness import run_ranks


class Model(Base):
    def validation_step(self, batch):
        self.log("label", batch[1].float().mean(), sync_dist=True, batch_size=len(batch[1]))
        self.log("seen", float(len(batch[1])), reduce_fx="sum", sync_dist=True)


def exact():
    return pytest.approx({"label": load_digits().target.mean(), "seen": 1797})


def everything(shards):
    return shards


def read_tars(shards):
    import webdataset as wds

    def stream(**options):
        return wds.WebDataset(shards, shardshuffle=False, empty_check=False, **options).decode().to_tuple("npy", "cls")

    dist.init_process_group("gloo")
    loaders = {
        "split": DataLoader(stream(nodesplitter=wds.split_by_node), 64),
        "batched": wds.WebLoader(stream(nodesplitter=wds.split_by_node).batched(64), batch_size=None, num_workers=2),
        "not by rank": DataLoader(stream(nodesplitter=everything), 64),
        "not by worker": wds.WebLoader(
            stream(nodesplitter=wds.split_by_node, workersplitter=everything), batch_size=64, num_workers=2
        ),
    }
    return {name: validate(Model(), loader) for name, loader in loaders.items()}


@pytest.mark.slow
def test_webdataset(tmp_path):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(str(tmp_path / "%d.tar"), maxcount=400, verbose=0) as writer:
        for n, (image, label) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
            writer.write({"__key__": str(n), "npy": image, "cls": int(label)})
    runs = run_ranks(read_tars, sorted(map(str, tmp_path.glob("*.tar")))).values[0]
    for kind in ("split", "batched"):
        assert (runs[kind].metrics, runs[kind].codes) == (exact(), ["uneven-batches"])
    assert runs["not by rank"].codes == ["duplicate-samples"]
    assert "ranks 0-1 read the same data" in runs["not by rank"].warnings[0]
    assert "the 2 DataLoader workers read the same data" in runs["not by worker"].warnings[-1]


def read_chunks(folder):
    from litdata import StreamingDataLoader, StreamingDataset

    dist.init_process_group("gloo")
    return [
        validate(Model(), StreamingDataLoader(StreamingDataset(folder, **options), batch_size=64))
        for options in ({}, {"drop_last": False})
    ]


@pytest.mark.slow
def test_litdata(tmp_path):
    streaming = pytest.importorskip("litdata.streaming")
    cache = streaming.Cache(str(tmp_path), chunk_size=200)
    for n, (image, label) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
        cache[n] = (torch.tensor(image), int(label))
    cache.done()
    cache.merge()
    dropping, whole = run_ranks(read_chunks, str(tmp_path), ranks=3).values[0]
    assert (dropping.metrics["seen"], dropping.codes) == (1728, ["dropped-samples"])
    assert "drop_last of the dataset left 69 of 1797 samples" in dropping.warnings[0]
    assert whole.metrics == exact()
    assert all(finding["repaired"] for finding in whole.report["findings"])
