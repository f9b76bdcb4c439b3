import json
import os
import subprocess
import sys

import pytest

from lightning_ddp_guard import go_offline
from lightning_ddp_guard.offline import activation
from lightning_ddp_guard.offline.switches.services import SWITCHES
from tests.offline.island import ROOT, Attempts, write_script

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


def test_it_sets_the_table_and_imports_nothing_heavy(island, tmp_path):
    source = f"""
        import sys
        from lightning_ddp_guard import go_offline
        go_offline()
        assert not {{"torch", "lightning", "sentry_sdk", "wandb", "urllib3"}} & set(sys.modules)
        {SHOW}
    """
    run = island.python(source, tmp_path, {"WANDB_MODE": "online"})
    expected = {name: switch.value for name, switch in SWITCHES.items()} | {"WANDB_MODE": "online"}
    assert expected.items() <= json.loads(run.out).items()
    assert "left as set WANDB_MODE=online" in " ".join(run.err.split())
    assert len(run.err.splitlines()) <= 12
    assert run.attempts == Attempts()
    assert os.listdir(tmp_path) == ["script.py"]


def test_a_switch_that_comes_too_late_is_named_with_the_remedy(island, tmp_path):
    (tmp_path / "albumentations.py").write_text("def check_for_updates(): ...")
    source = "import albumentations\nfrom lightning_ddp_guard import go_offline\ngo_offline()"
    late = island.python(source, tmp_path)
    assert "NO_ALBUMENTATIONS_UPDATE (albumentations made" in " ".join(late.err.split())
    assert "ddp-guard offline -- COMMAND" in late.err
    remedied = island.python(
        source, tmp_path, before=[sys.executable, "-m", "lightning_ddp_guard.cli", "offline", "--"]
    )
    assert "too late" not in remedied.err
    assert remedied.err.count("offline mode") == 1


@pytest.mark.parametrize(("env", "prints"), [({"RANK": "1"}, 0), ({"SLURM_PROCID": "3"}, 0), ({"RANK": "0"}, 1)])
def test_only_the_first_rank_prints(island, tmp_path, env, prints):
    run = island.python("from lightning_ddp_guard import go_offline; go_offline()", tmp_path, env)
    assert run.err.count("offline mode") == prints


def test_a_later_call_can_spare_a_server(island, tmp_path):
    source = f"from lightning_ddp_guard import go_offline; go_offline(); go_offline(keep_online='corp.test'); {SHOW}"
    environ = json.loads(island.python(source, tmp_path, {"WANDB_BASE_URL": "https://wandb.corp.test"}).out)
    assert "WANDB_MODE" not in environ
    assert (environ["WANDB_ERROR_REPORTING"], environ["HF_HUB_OFFLINE"]) == ("false", "1")


def test_children_keep_their_own_sitecustomize_and_path(island, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'mine'")
    source = """
        import subprocess, sys
        from lightning_ddp_guard import go_offline
        child = [sys.executable, "-c", "import sys, sitecustomize; print(sitecustomize.MARK, sys.path)"]
        before = subprocess.check_output(child)
        go_offline()
        assert subprocess.check_output(child) == before and before.startswith(b"mine")
    """
    assert "warning" not in island.python(source, tmp_path, {"PYTHONPATH": str(tmp_path / "site")}).err


def test_a_child_in_another_environment_is_covered(island, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    source = """
        import subprocess
        from lightning_ddp_guard import go_offline
        go_offline(sentry="drop")
        show = "import sys; print(sys.modules['lightning_ddp_guard.offline.activation'].current().sentry)"
        subprocess.run(["bare/bin/python", "-c", show], check=True)
    """
    assert island.python(source, tmp_path).out == "drop\n"


def test_a_child_imports_nothing_but_the_standard_library(island, tmp_path):
    child = "import sys; print(*sys.modules)"
    source = f"""
        import subprocess, sys
        from lightning_ddp_guard import go_offline
        subprocess.run([sys.executable, "-c", {child!r}], check=True)
        go_offline()
        subprocess.run([sys.executable, "-c", {child!r}], check=True)
    """
    before, after = (set(line.split()) for line in island.python(source, tmp_path).out.splitlines())
    added = {name.partition(".")[0] for name in after - before}
    assert added - sys.stdlib_module_names - {"__mp_main__", "sitecustomize"} == {"lightning_ddp_guard"}
    assert not added & {"asyncio", "ssl"}


def test_a_sentry_sdk_that_is_not_understood_still_imports(island, tmp_path):
    (tmp_path / "sentry_sdk").mkdir()
    (tmp_path / "sentry_sdk" / "__init__.py").write_text("from . import transport")
    (tmp_path / "sentry_sdk" / "transport.py").write_text("LOADER = type(__loader__).__name__")
    source = "import lightning_ddp_guard as g; g.go_offline(); import sentry_sdk; print(sentry_sdk.transport.LOADER)"
    run = island.python(source, tmp_path)
    assert run.out == "SourceFileLoader\n"
    assert "does not cover sentry_sdk.transport" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sentry": "dorp"}, "Did you mean 'drop'"),
        ({"offline": "sometimes"}, "auto"),
        ({"keep_online": [9000]}, "keep_online holds 9000"),
        ({"keep_online": True}, "keep_online holds True"),
        ({"keep_online": ["host:port"]}, "'host:port', which is not a host"),
        ({"spool_mb": 0}, "spool_mb is 0"),
        ({"spool_mb": float("nan")}, "spool_mb is nan"),
        ({"report_dir": 3}, "report_dir is 3"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(arguments, message):
    before = dict(os.environ)
    with pytest.raises(ValueError, match=message):
        go_offline(**arguments)
    go_offline(False)
    assert (dict(os.environ), activation.current()) == (before, None)


def test_run_and_offline_mode_share_one_sitecustomize_and_each_acts_only_if_asked(island, tmp_path):
    source = """
        import os, sys
        watched = sum(type(finder).__name__ == "ImportWatch" for finder in sys.meta_path)
        print(os.environ["PYTHONPATH"].count("boot"), "lightning_ddp_guard.offline.activation" in sys.modules, watched)
    """
    script = [sys.executable, write_script(source, tmp_path)]

    def under(*words):
        command = [sys.executable, "-m", "lightning_ddp_guard.cli", *words, "--", *script]
        return island.run(command, tmp_path, {"PYTHONPATH": str(ROOT)}).out.split()

    run, offline, both = under("run"), under("offline"), under("run", "--offline")
    assert [run[:2], offline[:2], both[:2]] == [["1", "False"], ["1", "True"], ["1", "True"]]
    assert int(run[2]) == int(offline[2]) == int(both[2]) - 1


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_process_that_dies_of_a_file_that_is_not_cached_hears_of_offline_mode(island, tmp_path, is_caught):
    source = f"""
        from lightning_ddp_guard import go_offline
        go_offline()
        try:
            raise OSError("An error happened, and we cannot find the requested files in the local cache.")
        except {"OSError" if is_caught else "KeyError"}:
            pass
    """
    after_the_error = island.python(source, tmp_path, check=False).err.partition("telemetry send")[2]
    assert ("In offline mode" in after_the_error) == (not is_caught)
