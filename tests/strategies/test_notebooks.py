"""The guard in a real Jupyter kernel."""

import sys

import pytest

from tests.harness import run_command

CELLS = [
    """
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_ddp_guard import GuardedDDP, GuardError

class Model(BoringModel):
    def on_validation_epoch_end(self):
        if self.global_rank == 1 and self.is_faulty:
            self.all_gather(torch.ones(3))

def fit(strategy, is_faulty):
    model = Model()
    model.is_faulty = is_faulty
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
    Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=2, **quiet).fit(model)
""",
    """
try:
    fit(GuardedDDP(), True)
except GuardError as error:
    print("caught", error.incident.kind, error.incident.location.file)
""",
    """
fit("guarded_ddp_notebook", False)
print("the kernel trains again")
""",
]
EXECUTE = f"""
import nbclient, nbformat.v4 as v4
notebook = v4.new_notebook(cells=[v4.new_code_cell(cell.strip()) for cell in {CELLS!r}])
nbclient.execute(notebook, allow_errors=True)
for output in (output for cell in notebook.cells for output in cell.outputs):
    print("shown:", output.get("text") or output)
"""


@pytest.mark.slow
def test_a_fault_shows_its_cell_and_source_and_raises_guard_error_in_the_kernel(tmp_path):
    pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    outcome = run_command([sys.executable, "-c", EXECUTE], tmp_path, {"HOME": str(tmp_path)})
    shown = " ".join(outcome.output.partition("shown:")[2].split())
    assert "Cell In[1]:9 self.all_gather(torch.ones(3))" in shown, outcome.output
    assert "caught mismatch Cell In[1]" in shown
    assert "the kernel trains again" in shown
