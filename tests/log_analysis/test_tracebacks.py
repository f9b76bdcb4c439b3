import random

import pytest

from tests.log_analysis.failures import OOM, RAISED
from tests.log_analysis.launchers import deepspeed, entry, labelled, srun, steps, torchrun, traceback, uncaught
from tests.log_analysis.samples import GLOO_CLOSED, SAVED, found, raised, started, summaries, verdicts

DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
IN_LIBRARY = traceback("OSError: [Errno 16] Device or resource busy").replace("/home/ada/birds", "/env/site-packages")


def shuffled(chance, texts):
    """The lines of several processes, each in its own order."""
    queues = [text.splitlines(keepends=True) for text in texts]
    turns = [queue for queue in queues for _ in queue]
    chance.shuffle(turns)
    return "".join(queue.pop(0) for queue in turns)


@pytest.mark.parametrize(
    "error",
    [
        "cv2.error: empty image",
        "queue.Empty",
        "Boom: no luck",
        "MemoryError",
        "socket.timeout: timed out",
        "a.b.Halt: 3",
    ],
)
@pytest.mark.parametrize("way", ["crlf", "cr", "syslog", "srun label", "kubectl", "docker json"])
def test_an_exception_may_have_any_name(error, way):
    (verdict,) = verdicts(SAVED[way](raised(1, error, "send")))
    assert verdict.summary == f"rank 1 raised {error}"
    assert ("no kind" in verdict.meaning[0], "model.py:41" in verdict.advice[0]) == (True, True)


@pytest.mark.parametrize(
    "line", ["Epoch: 3", "Failures:", "wandb: Synced", "UserWarning: slow", "    nn.Linear", "INFO: a"]
)
def test_other_output_between_the_frames_is_no_exception(line):
    log = uncaught("KeyError: 3").replace("main()\n", f"main()\n{line}\n")
    assert summaries(log) == ["a process raised KeyError: 3"]


@pytest.mark.parametrize(
    "after", ["", steps(7, 2), "Training finished\n", "wandb: epoch 3\nwandb: loss 0.52\nwandb: step 70\n" * 9]
)
def test_a_traceback_from_the_top_of_the_script_ends_the_job(after):
    assert summaries(steps(1, 6) + uncaught("KeyError: 3") + after) == ["a process raised KeyError: 3"]


def test_a_caught_error_counts_only_if_the_log_ends_in_it():
    (verdict,) = verdicts(traceback("KeyError: 3"))
    assert "caught" in verdict.cannot_tell[-1]
    assert verdicts(traceback("KeyError: 3") + "saved a file\n" * 30) == []


@pytest.mark.parametrize(
    "log",
    [
        IN_LIBRARY,
        "Exception in thread Thread-3:\n" + traceback("EOFError"),
        labelled("[rank0]:W0311 04:10:52.1 convert_frame.py:9] ", traceback("KeyError: 3")) + steps(1, 3),
        labelled("[rank0]:", traceback("KeyError: 3")) + steps(1, 3),
        uncaught("Done").partition("\n")[2],
        "MeanAbsoluteError: 0.31\n",
        "ValueError: no answer in this sample\nIt was:\nI do not know\n",
    ],
    ids=["library", "thread", "logger", "tee", "stack", "figure", "print"],
)
def test_what_only_looks_like_an_uncaught_error(log):
    assert verdicts(log) == []


def test_a_syntax_error_has_no_heading():
    log = '  File "/home/ada/train.py", line 7\n    x = (\n        ^\nSyntaxError: never closed\n' + "bye\n" * 30
    assert verdicts(log)[0].advice == ["Fix that error, starting from train.py:7."]


def test_richs_frames():
    log = "╭─ Traceback (most recent call last) ─╮\n│ /home/ada/train.py:7 in <module>   │\n╰──╯\nKeyError: 3\n"
    assert verdicts(log)[0].advice == ["Fix that error, starting from train.py:7."]


@pytest.mark.parametrize(
    "error",
    ["ImportError: undefined symbol: ncclCommRegister", "RuntimeError: Distributed package doesn't have NCCL built in"],
)
def test_an_error_is_not_nccls_because_it_says_nccl(error):
    (verdict,) = verdicts(uncaught(error) + srun(0, 1))
    assert (verdict.summary, verdict.advice[0][:14]) == (f"rank 0 raised {error}", "Fix that error")


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("label", ["[rank{}]: ", "{}: ", "[pod/trainer-{}/main] ", ""])
def test_one_chain_on_every_rank_is_one_verdict_however_the_lines_mix(seed, label):
    chain = IN_LIBRARY + DURING + uncaught("ValueError: no settings")
    log = started(4) + shuffled(random.Random(seed), [labelled(label.format(rank), chain) for rank in range(4)])
    (verdict,) = verdicts(log + deepspeed(2, 1))
    who, _, what = verdict.summary.partition(" raised ")
    assert what == "OSError: [Errno 16] Device or resource busy, then ValueError: no settings"
    assert who == ("ranks 0-3" if label in ("[rank{}]: ", "{}: ") else "at least 4 processes")
    assert "Every rank" in verdict.meaning[1]


@pytest.mark.parametrize("seed", range(10))
def test_different_errors_keep_their_ranks_and_lines(seed):
    one, other = raised(0, "KeyError: 3", "x"), raised(1, "a.Halt: now", "x").replace("line 41", "line 9")
    result = {each.suspects: each.advice[0][-12:] for each in verdicts(shuffled(random.Random(seed), [one, other]))}
    assert result == {(0,): "model.py:41.", (1,): " model.py:9."}


def test_words_that_processes_printed_at_once():
    frames = uncaught("").rstrip("\n") + "\n"
    log = frames * 3 + "KeyErrorKeyError: : 'label''label'\n\nKeyError: 'label'\n" + torchrun(1, 1)
    assert (summaries(log), found(log)) == (["at least 3 processes raised KeyError: 'label'"], [("rank-ended", ())])


def test_a_chain_of_one_kind_counts_its_process_once():
    chain = traceback(RAISED["disk-full"][1]) + DURING + uncaught(RAISED["disk-full"][0])
    assert summaries(chain * 2) == ["a file could not be written (at least 2 processes)"]


def test_two_errors_with_no_rank_are_both_told_and_given_to_no_rank():
    log = uncaught(OOM) + uncaught("OSError: no weights") + torchrun(1, 1)
    assert found(log) == [("cuda-out-of-memory", ()), ("rank-ended", ())]
    assert "follows from the first" in verdicts(log)[1].cannot_tell[0]


def test_what_a_rank_raises_as_it_cleans_up_is_left_out():
    log = labelled("[rank1]: ", traceback("KeyError: 3") + DURING + uncaught(GLOO_CLOSED))
    assert summaries(log) == ["rank 1 raised KeyError: 3"]


def test_a_ray_worker_that_cannot_import():
    wrapper = "RuntimeError: The actor with name Learner failed to import on the worker. This may be because"
    log = traceback(wrapper) + "\n" + traceback("ImportError: no fastmel") + uncaught("AssertionError: no learner")
    assert summaries(log) == ["a process raised ImportError: no fastmel", "a process raised AssertionError: no learner"]


def test_the_runtimes_last_words_are_an_error():
    log = "terminate called after throwing an instance of 'std::length_error'\n  what():  vector::reserve\n"
    assert summaries(log + torchrun(1, -6)) == ["rank 1 raised vector::reserve"]


def test_a_full_disk_counts_though_a_library_passed_over_it():
    log = IN_LIBRARY.replace("[Errno 16] Device or resource busy", "[Errno 28] No space left on device")
    assert (found(log), found(log + steps(1, 3))) == ([("disk-full", ())], [])


@pytest.mark.parametrize(("copies", "who"), [(1, "rank 2"), (4, "at least 4 processes")])
def test_the_rank_that_a_parent_names_may_be_one_of_many(copies, who):
    relayed = "-- Process 2 terminated with the following error:\n" + traceback("KeyError: 3")
    assert summaries(traceback("KeyError: 3") * copies + relayed) == [f"{who} raised KeyError: 3"]


def test_a_text_that_was_printed_twice_at_once():
    assert summaries(uncaught("KeyErrorKeyError: : no labelno label")) == ["a process raised KeyError: no label"]


@pytest.mark.parametrize("library", ["/lib/python3.11", "/usr/lib64/python3.9"])
def test_a_worker_whose_parent_died_as_it_started_is_no_cause(library):
    orphan = uncaught("_pickle.UnpicklingError: pickle data was truncated").replace("/home/ada", library)
    assert summaries(uncaught("KeyError: 3") + orphan) == ["a process raised KeyError: 3"]


def test_two_copies_of_an_error_are_two_processes():
    twice = uncaught("KeyError: 3") * 2
    assert summaries(twice) == ["at least 2 processes raised KeyError: 3"]
    assert summaries(twice + torchrun(0, 1)) == ["at least 2 processes raised KeyError: 3"]


def test_each_worker_that_ray_reports_counts_once():
    report = 'ray::Worker.step() (pid={}, ip=192.0.2.7)\n  File "/home/ada/roll.py", line 4, in step\nKeyError: 3\n'
    assert summaries("".join(map(report.format, (11, 12, 13)))) == ["at least 3 processes raised KeyError: 3"]


def test_one_error_is_pinned_on_no_rank_if_several_exited_with_an_error():
    log = uncaught("KeyError: 3") + torchrun(0, 1)
    assert summaries(log) == ["rank 0 raised KeyError: 3"]
    assert summaries(log + entry(1, 1, 1)) == ["a process raised KeyError: 3"]


def test_a_long_path_in_an_error_is_cut_and_not_left_out():
    (summary,) = summaries(uncaught(f"OSError: Not found: /data/{'birds/' * 40}index.json"))
    assert "/data/birds/birds/" in summary
    assert summary.endswith(" ...")


@pytest.mark.parametrize("length", range(100, 150, 7))
def test_a_password_at_the_place_of_the_cut_is_masked(length):
    (summary,) = summaries(uncaught(f"OSError: {'x' * length} https://ada:hunter2hunter2hunter2@data.test/{'y' * 60}"))
    assert "hunt" not in summary


def test_an_error_that_a_library_logged_as_it_was_imported_is_not_the_cause():
    on_import = traceback("OSError: no libfast.so", "<module>").replace("/home/ada/birds", "/env/site-packages")
    assert summaries(on_import + uncaught("KeyError: 3") + torchrun(0, 1)) == ["rank 0 raised KeyError: 3"]
    assert summaries(on_import + torchrun(0, 1)) == ["rank 0 raised OSError: no libfast.so"]


def test_an_error_at_the_top_of_a_spawned_rank_needs_no_word_from_its_parent():
    top = '\n  File "/opt/env/site-packages/torch/multiprocessing/spawn.py", line 90, in _wrap\n    fn(i, *args)\n'
    assert summaries(traceback("KeyError: 3").replace("\n", top, 1)) == ["a process raised KeyError: 3"]


def test_an_extension_that_is_missing_follows_from_the_build_that_failed():
    missing = uncaught("ImportError: /home/ada/.cache/torch_extensions/adam/adam.so: cannot open shared object file")
    assert summaries(missing + uncaught("OSError: no compiler")) == ["a process raised OSError: no compiler"]
    assert "raised ImportError" in summaries(missing)[0]


def test_an_override_that_hydra_refuses_is_the_cause_of_a_lost_store():
    refused, lost = "Could not override 'model.wings'.\n", uncaught("torch.distributed.DistNetworkError: Broken pipe")
    assert found(refused + torchrun(0, 1) + lost) == [("not-started", ())]


def test_a_frame_of_a_cpp_stack_is_no_exception():
    frame = "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x57 (0x7f01 in /opt/env/libc10.so)"
    assert summaries(uncaught(f"{frame}\nKeyError: 3")) == ["a process raised KeyError: 3"]


@pytest.mark.parametrize("before", ["", "Traceback (most recent call last):\n"])
def test_an_exception_whose_line_broke_after_its_name_is_one_error(before):
    assert summaries(before + uncaught("ValueError\n: no wings")) == ["a process raised ValueError: no wings"]


def test_a_number_within_a_group_is_not_taken_for_a_rank():
    report = "[PG 3 Rank 1] Process group watchdog thread terminated with exception: CUDA error: misaligned address\n"
    log = f"[rank5]:[E ProcessGroupNCCL.cpp:1414] {report}terminate called after throwing\n  what():  {report}"
    assert found(started(8) + log) == [("cuda-kernel-fault", (5,))]


def test_torchruns_error_at_a_closed_rendezvous_is_no_cause():
    closed = uncaught("AttributeError: 'NoneType' object has no attribute 'is_failed'")
    assert summaries(uncaught("KeyError: 3") + closed) == ["a process raised KeyError: 3"]
