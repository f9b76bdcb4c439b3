"""The real transformers, datasets and wandb, in a network namespace with no route out."""

import importlib.util
import re
import sys

import pytest

from tests.harness import free_port
from tests.offline.island import ROOT, Attempts, open_island

EXAMPLE = ROOT / "examples" / "huggingface_trainer.py"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MISSING = [name for name in ("transformers", "accelerate", "datasets", "wandb") if not importlib.util.find_spec(name)]
pytestmark = [pytest.mark.huggingface, pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")]


@pytest.fixture(scope="module")
def island():
    with open_island() as opened:
        yield opened


@pytest.fixture(scope="module")
def env():
    """With the model in the cache."""
    from huggingface_hub import constants, snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "OMP_NUM_THREADS": "1", "WANDB_API_KEY": "0" * 40}


LATE = f"""
import sys
import lightning, datasets, transformers, wandb
from transformers import AutoTokenizer
from lightning_ddp_guard import GuardedDDP

assert "huggingface_hub.constants" in sys.modules and "datasets.config" in sys.modules
GuardedDDP(offline=True)
print(AutoTokenizer.from_pretrained({MODEL!r}).tokenize("No route out"))
with open("rows.csv", "w") as file:
    file.write("a\\n1\\n")
print(datasets.load_dataset("csv", data_files="rows.csv")["train"][0])
with wandb.init(project="p") as run:
    run.log({{"a": 1}})
try:
    datasets.load_dataset("some/data")
except ConnectionError:
    transformers.AutoModel.from_pretrained("some/model")
"""


def test_libraries_that_were_imported_before_the_flag_make_no_attempt(island, env, tmp_path):
    run = island.python(LATE, tmp_path, env, check=False)
    assert (run.out.splitlines()[:2], run.attempts) == (["['no', 'route', 'out']", "{'a': 1}"], Attempts()), run.err
    assert "too late" not in run.err
    assert "ddp-guard: a model or a data set is not in Hugging Face's cache" in run.err


def fine_tune(island, env, folder, *arguments, guarded=True):
    before = [sys.executable, "-m", "lightning_ddp_guard.cli", "run", "--offline", "--"] * guarded
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    env = env if guarded else {**env, "HF_HUB_OFFLINE": "1"}
    return island.run([*before, *torchrun, EXAMPLE, *arguments], folder, env, check=not arguments)


def test_the_unedited_example_gives_stocks_loss_with_no_route_out(island, env, tmp_path):
    stock, guarded = (fine_tune(island, env, tmp_path, guarded=guarded) for guarded in (False, True))
    assert re.search("The loss is .*", guarded.out)[0] == re.search("The loss is .*", stock.out)[0]
    assert (guarded.attempts, guarded.err.count("ddp-guard:")) == (Attempts(), 1), guarded.err


def test_an_evaluation_on_rank_zero_alone_is_named_with_its_line(island, env, tmp_path):
    run = fine_tune(island, env, tmp_path, "--fault")
    line = EXAMPLE.read_text().splitlines().index("    scores = trainer.evaluate()") + 1
    assert run.code != 0
    assert "[mismatch]" in run.err, run.err
    assert re.search(rf"rank 0 .* huggingface_trainer.py:{line}\n", run.err), run.err
